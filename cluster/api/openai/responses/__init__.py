"""OpenAI's Responses API, without its state."""
