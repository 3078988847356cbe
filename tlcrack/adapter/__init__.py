"""Find, read and check an adapter's files. Nothing here builds a model, so bad input fails quickly."""
