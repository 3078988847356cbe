"""Build a TransformerLens model, and its bare twin, from a base and its changes."""
