"""`rollout check`: finds out by experiment what an env is, and whether it can be trusted."""
