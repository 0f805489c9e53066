"""Each architecture, written once over the ops."""
