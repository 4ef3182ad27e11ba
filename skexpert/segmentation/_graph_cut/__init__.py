"""Labels of minimum energy on a pixel grid, by graph cuts."""
