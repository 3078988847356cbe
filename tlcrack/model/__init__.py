"""Merge, load and run. Every difference between TransformerLens versions and architectures lives here."""
