"""The built-in processors that need no grammar."""
