"""Learning to segment objects from masks with one id per object."""
