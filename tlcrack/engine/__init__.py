"""Load a model and run it. Every difference between TransformerLens versions lives here."""
