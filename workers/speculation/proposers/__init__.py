"""The sources of proposed tokens."""
