"""Which tokens those changes write and respond to."""
