"""Many engines: worker actors, the router, the gateway and its doors."""
