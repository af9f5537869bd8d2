"""Scores as a run is told of them, and what its directory knows them by."""

from collections.abc import Mapping
from typing import Any

from rollout_envs.adapters.adapter import Adapter
from rollout_transports.errors import UsageError

from ..agents.judge import Judge, identity_of
from ..episodes.rules import REWARD
from ..episodes.scoring import SCORE_TIMEOUT, Scoring
from ..store.masking import masked
from ..store.rows import as_json
from .policy_spec import describe_function

_JUDGE = ("model", "base_url", "rubric")


def scoring_for(
    adapter: Adapter,
    score: Any,
    metrics: Mapping[str, Any],
    missing_reward: float | None,
    timeout: float = SCORE_TIMEOUT,
) -> Scoring:
    """A table stands for a judge."""
    named = {name: _judge_or(each) for name, each in metrics.items()}
    return Scoring(adapter, _judge_or(score), named, missing_reward, timeout)


def score_settings(scoring: Scoring) -> dict[str, Any]:
    """Each is `None` or empty if it is the default, as it was before there was a choice."""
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


def _judge_or(spec: Any) -> Any:
    if not isinstance(spec, Mapping):
        return spec
    if lacking := [key for key in _JUDGE if key not in spec]:
        raise UsageError(f"a judge needs {' and '.join(lacking)}")
    return Judge(**spec)


def _identity(function: Any) -> Any:
    if isinstance(function, Judge):
        return as_json(masked(identity_of(function)))
    name, args = describe_function(function)
    return as_json(masked({"function": name} | ({"args": args} if args else {})))


def drop_fingerprints(settings: dict[str, Any]) -> None:
    """Earlier releases knew code by these, where a cell now has its `sources`."""
    for each in [settings, settings.get("score"), *settings.get("metrics", {}).values()]:
        if isinstance(each, dict):
            each.pop("wraps", None)
            each.pop("code", None)
