"""A cell's `sources`: the digests of the user's own code, each under the part that it plays."""

from collections.abc import Mapping

from rollout_envs.adapters.client import ClientAdapter

from ..agents.policy import options_of
from ..episodes.rules import REWARD
from ..episodes.scoring import Scoring
from ..pool.env_settings import EnvSettings
from ..pool.targets import Hosted
from ..store.format import Cell
from .digests import VALUE, digests_of, digests_of_env
from .specs import RunSpec

_MOST_NAMED = 5


def run_sources(spec: RunSpec) -> dict[str, dict[str, str]]:
    """By the cell's id."""
    found = {}
    for env in spec.envs:
        shared = env_sources(env.settings) | score_sources(env.scoring)
        for cell in env.cells:
            options = options_of(policy := cell.policy.policy)
            found[cell.id] = _of("policy", options.template if options else policy) | shared
    return found


def env_sources(env: EnvSettings) -> dict[str, str]:
    adapter = env.adapter
    found = _of(
        "adapter", [adapter, adapter.client if isinstance(adapter, ClientAdapter) else None]
    )
    for spec in {each.spec for each in env.targets if isinstance(each, Hosted)}:
        found |= {f"env: {name}": digest for name, digest in digests_of_env(spec).items()}
    return found


def score_sources(scoring: Scoring) -> dict[str, str]:
    found: dict[str, str] = {}
    for name, scorer in scoring.scorers.items():
        found |= _of(_part_of(name), scorer.function)
    return found


def with_scores(sources: Mapping[str, str], scoring: Scoring) -> dict[str, str]:
    """With those of these scorers, in place of the ones that had their names."""
    parts = tuple(f"{_part_of(name)}: " for name in scoring.scorers)
    return {k: v for k, v in sources.items() if not k.startswith(parts)} | score_sources(scoring)


def what_changed(stored: Mapping[str, str], now: Mapping[str, str]) -> str | None:
    """A new name is no change: whatever has begun to use it has changed too."""
    names = [name for name in stored if stored[name] != now.get(name)]
    names.sort(key=lambda name: name in now and f": {VALUE}" in name)
    more = f", and {len(names) - _MOST_NAMED} more" * (len(names) > _MOST_NAMED)
    return f"its code has changed ({'; '.join(names[:_MOST_NAMED])}{more})" if names else None


def forget_state(cell: Cell, after_play: Mapping[str, str]) -> bool:
    """Drop the values that changed as it was played, such as a cache. Returns whether any did."""
    state = [k for k, v in cell.sources.items() if f": {VALUE}" in k and after_play.get(k) != v]
    for name in state:
        del cell.sources[name]
    return bool(state)


def scorers_differ(one: Cell, other: Cell) -> bool:
    """Whether their digests show that different code made their rewards, whatever its file."""
    ours, theirs = (
        {k.partition(" in ")[0]: v for k, v in cell.sources.items() if k.startswith("score: ")}
        for cell in (one, other)
    )
    return any(ours[name] != theirs[name] for name in ours.keys() & theirs.keys())


def _part_of(score: str) -> str:
    return "score" if score == REWARD else f"metric {score}"


def _of(part: str, given: object) -> dict[str, str]:
    return {f"{part}: {name}": digest for name, digest in digests_of(given).items()}
