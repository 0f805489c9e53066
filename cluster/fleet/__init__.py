"""A deployment's models, and how they change while requests run."""
