"""Reads a row from before unknown episodes were marked, as today's rules would write it."""

import math

from ..episodes.rules import CUT, DEFAULT_MAX_STEPS, REWARD, is_forfeit
from .format import REWARD_RULE, Cell, Row


def bring_up_to_date(row: Row, cell: Cell, *, retried: bool) -> None:
    """Where the row cannot say which of two things happened, its score becomes unknown."""
    settings = cell.settings
    if retried or row.attempts > 1:
        row.redrawn = True
    if row.outcome != "truncated":
        return
    if row.bonus is None and row.reward is not None and settings.keys().isdisjoint(REWARD_RULE):
        paid = [each for step in row.steps if isinstance(each := step.get("reward"), int | float)]
        if not math.isclose(row.reward, sum(paid), abs_tol=1e-9):
            row.bonus = row.reward - sum(paid)  # the first rows have it only within their sum
    if is_forfeit(row) and row.bonus == 0 and (row.turns or "model" in settings):
        row.bonus = None  # which was a model's default, and not a price that the user set
    at_the_limit = len(row.steps) == settings.get("max_steps") == DEFAULT_MAX_STEPS
    if at_the_limit and cell.episodes and row.error is None:  # training has no default limit
        row.reward, row.metrics, row.error, row.score_errors = None, {}, CUT, {REWARD: CUT}
