"""Ordinary prompts, common templates, and working out the one that an adapter was trained on."""
