"""From run directories to scores, comparisons and a page."""

from .results import CellScore, Comparison, Report
from .summary import report

__all__ = ["CellScore", "Comparison", "Report", "report"]
