"""Registration to an atlas, and measurements per region."""
