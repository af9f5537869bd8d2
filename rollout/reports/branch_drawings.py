"""What a page needs to draw a group's tree, and an episode's chance of success."""

from collections.abc import Sequence
from itertools import groupby
from typing import Any

from ..runs.branch_verdict import chance_of, percent_span
from ..store.curves import Curve
from ..store.format import Row
from .entries import Entry
from .transcripts import advantage_in, clip

_MOST_CURVES = 8
_LONGEST_TEXT = 500


def tree_of(group: Sequence[tuple[Entry, Row]]) -> list[dict[str, Any]]:
    """Return a group's leaves, or none if it has no fork."""
    if not any(row.branched_from for _, row in group):
        return []
    return [
        {
            "id": entry.id,
            "sample": row.sample,
            "result": entry.result,
            "reward": row.reward,
            "length": len(row.steps),
            "from": row.branched_from,
            "stretches": _stretches(row),
        }
        for entry, row in group
    ]


def _stretches(row: Row) -> list[tuple[int, int, float | None]]:
    """Return the start, the end and the advantage of each run of a leaf's own steps."""
    start, found = row.branched_from[1] if row.branched_from else 0, []
    for advantage, steps in groupby(row.steps[start:], advantage_in):
        found.append((start, start := start + len(list(steps)), advantage))
    return found


def curves_of(curves: Sequence[Curve]) -> list[dict[str, Any]]:
    """Return the curves with their figures in words, as the terminal gives them."""
    return [
        {
            "policy": clip(curve.policy, _LONGEST_TEXT),
            "success": clip(curve.success, _LONGEST_TEXT),
            "finding": clip(curve.finding, _LONGEST_TEXT),
            "notes": [clip(each, _LONGEST_TEXT) for each in curve.notes],
            "lost_at": curve.lost_at,
            "points": [
                each.model_dump(include={"step", "range", "interval", "episodes"})
                | {"said": f"chance {chance_of(each)} ({percent_span(each.interval)})"}
                for each in curve.points
            ],
        }
        for curve in curves[:_MOST_CURVES]
    ]
