"""llama.cpp's file format: one file, or a few parts, with the weights, their configuration and the tokenizer."""
