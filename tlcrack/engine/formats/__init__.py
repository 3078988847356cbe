"""How a prompt is wrapped, and where an answer ends."""
