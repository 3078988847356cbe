"""What attacks and the verifier share: the model under attack, and searches over its answers and prompts."""
