"""The data model, validation, lazy evaluation and runtime support shared by all estimators."""
