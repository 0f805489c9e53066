"""The recurrent layers of hybrid models: what they compute, and their state between passes."""
