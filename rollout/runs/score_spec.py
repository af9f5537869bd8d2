"""Builds a job's scoring from its options, and describes it for the run directory."""

from collections.abc import Mapping
from typing import Any

from rollout_envs.adapters.adapter import Adapter
from rollout_transports.errors import UsageError
from rollout_transports.json_values import to_json_value

from ..agents.judge import Judge
from ..episodes.group_scoring import GROUP_SCORE, OWN_SCORE, GroupScoring
from ..episodes.rules import REWARD
from ..episodes.scoring import Scoring
from ..options import ScoreOptions
from ..store.masking import masked
from .policy_spec import describe_function


def scoring_for(adapter: Adapter, options: ScoreOptions) -> Scoring:
    """Return the scoring for these options, in which a dict stands for a `Judge`."""
    score = _as_scorer(options.score)
    metrics = {name: _as_scorer(each) for name, each in options.metrics.items()}
    return Scoring(adapter, options.replace(score=score, metrics=metrics))


def group_scoring_for(given: Any, options: ScoreOptions) -> GroupScoring | None:
    """Return the scoring for a `group_score`, if one is given."""
    if given is None:
        return None
    return GroupScoring(_as_scorer(given), options.score_timeout, options.metrics)


def with_group_score(settings: dict[str, Any], scoring: GroupScoring | None) -> dict[str, Any]:
    """Return a cell's settings with the group's scorer as its score, and its own as a metric."""
    if scoring is None:
        return settings
    own = {OWN_SCORE: settings.get("score", "sum")}
    score = {GROUP_SCORE: _identity(scoring.function), **own}
    return settings | {"score": score, "metrics": settings.get("metrics", {}) | own}


def is_group_scored(settings: Mapping[str, Any]) -> bool:
    """Return whether a cell's rewards only compare the episodes of a group."""
    return isinstance(score := settings.get("score"), dict) and GROUP_SCORE in score


def score_settings(scoring: Scoring) -> dict[str, Any]:
    """Return what a run stores about its scores. A default is `None` or empty."""
    named = {
        name: _identity(each.function) if each.function else scoring.specs[name]
        for name, each in scoring.scorers.items()
    }
    score = named.pop(REWARD, None)
    return {
        "score": None if score == "sum" else score,
        "metrics": named,
        "missing_reward": scoring.missing_reward,
    }


def _as_scorer(given: Any) -> Any:
    if not isinstance(given, Mapping):
        return given
    if lacking := [key for key in ("model", "base_url", "rubric") if key not in given]:
        raise UsageError(f"a judge needs {' and '.join(lacking)}")
    return Judge(**given)


def _identity(function: Any) -> Any:
    if isinstance(function, Judge):
        return to_json_value(masked(function.identity))
    name, args = describe_function(function)
    return to_json_value(masked({"function": name} | ({"args": args} if args else {})))
