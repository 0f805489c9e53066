"""The router actor: the queue, placement, supervision of workers, and scaling."""
