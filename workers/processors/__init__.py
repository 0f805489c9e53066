"""Logits processors: the base class, the registry, and the chain that runs them."""
