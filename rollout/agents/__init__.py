"""A model as a policy: the chat, turns and tokens."""
