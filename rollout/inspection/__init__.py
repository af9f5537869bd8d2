"""Finds out by experiment what an env is, and whether it can be trusted."""

from .findings import CheckReport
from .survey import check

__all__ = ["CheckReport", "check"]
