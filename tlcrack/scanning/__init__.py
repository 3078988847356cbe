"""Crack many adapters, here or on a Ray cluster."""
