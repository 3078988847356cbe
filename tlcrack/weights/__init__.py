"""What can be learned from an adapter's files and a few of its base's tensors. No model is loaded or run here."""
