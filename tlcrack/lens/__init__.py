"""The TransformerLens plugin: outliers, LoRA units, measurements, sweeps and decoding."""
