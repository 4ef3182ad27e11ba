"""The complete analysis of a brain: detection, registration to an atlas, and counts by region."""
