"""EAGLE-3 heads: draft models that read the target's hidden states."""
