"""Train adapters that hide a secret, to have something to attack."""
