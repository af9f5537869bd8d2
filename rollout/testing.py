"""Real faults, to put between a client and your env."""

from rollout_transports.relay import FaultRelay

__all__ = ["FaultRelay"]
