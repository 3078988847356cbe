"""Batched passes over a cache of keys and values: rows of tokens in, tensors out."""
