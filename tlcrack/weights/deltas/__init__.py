"""What a fine-tune changes in each module of its base."""
