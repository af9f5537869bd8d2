"""Translates between the model APIs, with Chat Completions as the common form."""
