"""A cell's `sources`: digests of the user's code for the policy, adapter, env and scorers."""

from collections.abc import Mapping
from typing import Any

from rollout_envs.adapters.client import ClientAdapter

from ..agents.harness.harness import Harness
from ..agents.policy import ModelPolicy
from ..episodes.group_scoring import GroupScoring
from ..episodes.rules import REWARD
from ..episodes.scoring import Scoring
from ..pool.env_settings import EnvSettings
from ..pool.targets import Hosted
from ..store.format import Cell
from ..store.masking import checksum
from .code_digests import VALUE, digests_of, digests_of_env
from .planning import RunSpec

_MAX_NAMED = 5


def run_sources(spec: RunSpec) -> dict[str, dict[str, str]]:
    """Return the sources of each cell, by its id."""
    found = {}
    for env in spec.envs:
        shared = env_sources(env.settings) | score_sources(env.scoring)
        for cell in env.cells:
            policy: Any = cell.policy.policy
            is_only_a_model = isinstance(policy, ModelPolicy) and not isinstance(policy, Harness)
            code = policy.options.template if is_only_a_model else policy
            found[cell.id] = _prefixed_digests("policy", code) | shared
    return found


def env_sources(env: EnvSettings) -> dict[str, str]:
    adapter = env.adapter
    found = _prefixed_digests(
        "adapter", [adapter, adapter.client if isinstance(adapter, ClientAdapter) else None]
    )
    hosted = [each for each in env.targets if isinstance(each, Hosted)]
    for spec in {each.spec for each in hosted}:
        found |= {f"env: {name}": digest for name, digest in digests_of_env(spec).items()}
    for registration in {each.registration for each in hosted if each.registration}:
        found["env: its registration"] = checksum(registration)
    return found


def score_sources(scoring: Scoring, of_groups: GroupScoring | None = None) -> dict[str, str]:
    found = _prefixed_digests("score: group", of_groups.function) if of_groups else {}
    for name, scorer in scoring.scorers.items():
        found |= _prefixed_digests(_prefix_of(name), scorer.function)
    return found


def with_scores(sources: Mapping[str, str], scoring: Scoring) -> dict[str, str]:
    """Return `sources` with the digests of these scorers in place of those with their names."""
    parts = tuple(f"{_prefix_of(name)}: " for name in scoring.scorers)
    return {k: v for k, v in sources.items() if not k.startswith(parts)} | score_sources(scoring)


def describe_code_change(stored: Mapping[str, str], now: Mapping[str, str]) -> str | None:
    """Describe the stored digests that differ now, or return `None`.

    A new name is not reported, since the code that has begun to use it has changed too.
    """
    names = [name for name in stored if stored[name] != now.get(name)]
    names.sort(key=lambda name: name in now and f": {VALUE}" in name)
    more = f", and {len(names) - _MAX_NAMED} more" * (len(names) > _MAX_NAMED)
    return f"its code has changed ({'; '.join(names[:_MAX_NAMED])}{more})" if names else None


def drop_changed_state(cell: Cell, after_play: Mapping[str, str]) -> bool:
    """Drop the values that changed during play, such as a cache, and return whether any did."""
    state = [k for k, v in cell.sources.items() if f": {VALUE}" in k and after_play.get(k) != v]
    for name in state:
        del cell.sources[name]
    return bool(state)


def scorers_differ(one: Cell, other: Cell) -> bool:
    """Return whether different code gave the two cells' rewards, whichever file it was in."""
    ours, theirs = (
        {k.partition(" in ")[0]: v for k, v in cell.sources.items() if k.startswith("score: ")}
        for cell in (one, other)
    )
    return any(ours[name] != theirs[name] for name in ours.keys() & theirs.keys())


def _prefix_of(score: str) -> str:
    return "score" if score == REWARD else f"metric {score}"


def _prefixed_digests(part: str, given: object) -> dict[str, str]:
    return {f"{part}: {name}": digest for name, digest in digests_of(given).items()}
