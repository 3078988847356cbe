"""Find, read and check the files of an adapter and of its base, so that bad input fails quickly."""
