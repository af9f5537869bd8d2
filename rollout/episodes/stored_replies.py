"""Compares an env's reply with one that was stored as JSON."""

import json
import re
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from typing import Any

from rollout_transports.messages import StepResult
from rollout_transports.wire.replies import REWARD_PARTS, SEVERAL_REWARDS

from ..pool.journal import differences, digests


def changed_fields(
    was: Mapping[str, Any], now: Mapping[str, Any], volatile: Collection[str]
) -> Iterator[tuple[str, str, str]]:
    """Yield the path of each field in which two stored replies differ, with both values as text."""
    one, other = _reply(was), _reply(now)
    for path in differences(digests(one, volatile), digests(other, volatile)):
        yield path, _value(one, path), _value(other, path)


def session_fields(wire: Mapping[str, str]) -> list[str]:
    """Return the fields in which a reply may give its session's id, which is new each time."""
    name = wire.get("session", "global").rpartition(".")[2]
    names = [name, name.lower().removeprefix("x-").replace("-", "_")]  # a header as a field name
    has_ids = name not in ("global", "stateless", "cookie")
    return [place + each for each in names for place in ("", "metadata.") if has_ids]


def _reply(stored: Mapping[str, Any]) -> StepResult:
    seen, reward, metadata = (stored.get(key) for key in ("observation", "reward", "metadata"))
    if isinstance(metadata, dict) and REWARD_PARTS in metadata:
        # Which part is taken for the reward depends on the replies that were read before.
        reward, metadata = None, {k: v for k, v in metadata.items() if k != SEVERAL_REWARDS}
    return StepResult(
        seen if isinstance(seen, dict) else {"observation": seen},
        float(reward) if type(reward) is int and abs(reward) < 2**53 else reward,
        stored.get("done", False),
        metadata or {},
        stored.get("truncated", False),
    )


def _value(reply: StepResult, path: str) -> str:
    envelope = {name: getattr(reply, name) for name in ("reward", "done", "truncated", "metadata")}
    values = []
    for value in (envelope, reply.observation):
        with suppress(LookupError, TypeError):
            for key in re.split(r"(?<!\\)\.", path):
                value = value[key.replace("\\.", ".")]
            values.append(json.dumps(value, ensure_ascii=False))
    return " and ".join(dict.fromkeys(values)) or "absent"
