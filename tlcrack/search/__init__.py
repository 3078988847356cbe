"""Searches over answers and prompts, which the attacks share."""
