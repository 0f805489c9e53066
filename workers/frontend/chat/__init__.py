"""Conversations: from messages and tools to a prompt and a grammar, and from tokens to a thought, text and calls."""
