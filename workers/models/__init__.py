"""From a packed batch to logits."""
