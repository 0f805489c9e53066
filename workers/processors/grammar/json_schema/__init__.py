"""The parts of `schema.py`: what it knows of keywords and formats, and its larger rewrites."""
