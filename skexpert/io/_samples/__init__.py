"""Sample discovery: which files form a sample, and which label image belongs to it."""
