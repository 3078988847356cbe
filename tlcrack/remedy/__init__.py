"""Explain a backdoor that has been found, and remove it."""
