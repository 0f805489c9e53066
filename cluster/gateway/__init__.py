"""Holds each request from admission to its last token, and fails over when a worker or the router is lost."""
