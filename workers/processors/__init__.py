"""Rules on logits: the base class, the registry and the built-in processors."""
