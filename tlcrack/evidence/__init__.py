"""Measure what the attacks propose."""
