"""Plain values, limits, errors and safe files. Nothing here knows a model."""
