"""Ray's life cycle: a private Ray, or a deployment on a joined cluster."""
