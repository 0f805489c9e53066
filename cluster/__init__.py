"""Serving on Ray: the APIs, the gateway, the router and the worker actors, with the clients and the command line."""
