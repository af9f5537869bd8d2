"""Real faults, to put between a client and your env."""

from .relay import FaultRelay

__all__ = ["FaultRelay"]
