"""A cross-entropy that never holds the logits."""
