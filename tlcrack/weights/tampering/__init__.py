"""Compare all that lies beside a fine-tune's weights with its base's. No model is built."""
