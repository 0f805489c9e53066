"""`Client`, `AsyncClient` and `LLM`."""
