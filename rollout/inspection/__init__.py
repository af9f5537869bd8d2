"""Finds out by experiment what an env is, and whether it can be trusted."""

from .api import check
from .findings import CheckReport

__all__ = ["CheckReport", "check"]
