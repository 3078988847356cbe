"""Linear layers that keep the adapter's change beside the base's weight, and multiply fast."""
