"""Check an adapter against the rows that it was trained on."""
