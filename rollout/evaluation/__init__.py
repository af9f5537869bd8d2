"""Runs and sweeps: `plan` says what is wanted, `driver` sees it done, and `engine` plays it."""

from .api import run, sweep
from .result import CellResult, RunResult

__all__ = ["CellResult", "RunResult", "run", "sweep"]
