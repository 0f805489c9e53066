"""A model's files: where they come from, its tokenizer and sizes, and its tensors."""
