"""Adapters, which say what the actions and observations of an env mean."""
