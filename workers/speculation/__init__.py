"""Speculative decoding: proposers, the planner that weighs them, and the verifier."""
