"""Servers that a pool starts and stops by itself."""

from rollout_transports.launchers import Command, Docker

__all__ = ["Command", "Docker"]
