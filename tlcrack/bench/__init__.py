"""Score methods against the truth. Nothing outside this package reads a truth file."""
