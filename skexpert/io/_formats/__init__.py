"""One adapter per file format. `registry` lists them, and `base` defines their interface."""
