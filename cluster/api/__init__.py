"""The wire formats. Each turns its messages into a `Request`, and an answer back into its messages."""
