"""Plays episodes with an agent that has its own loop and its own model client."""
