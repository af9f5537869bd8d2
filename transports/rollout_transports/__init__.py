"""Moves messages to and from env servers: addresses, credentials, links, launchers and errors.

Queueing and the recovery of episodes belong to `rollout.pool`. Users import from `rollout`.
"""
