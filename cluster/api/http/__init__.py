"""What the HTTP APIs share: reading a body, the course of a request, statuses, and server-sent events."""
