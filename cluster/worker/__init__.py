"""The worker actor and the loop that drives its engine."""
