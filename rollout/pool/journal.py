"""The record of an episode so far, against which a replay is checked."""

import json
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, TypeAlias

from rollout_envs.adapters.tools import is_tool_call
from rollout_transports.dialects import Dialect
from rollout_transports.errors import EnvError
from rollout_transports.host_connector import Deal, HostLink
from rollout_transports.link import Link
from rollout_transports.messages import Kind, StepResult
from rollout_transports.packs import PackedLink

Digests: TypeAlias = dict[str, int]

_SMALL_REPLY = 1024  # its digests would take about as much room, and some time
_MAX_PATH_DEPTH = 4
_MAX_KEYS_TO_SPLIT = 64


class ForkEvidence(NamedTuple):
    """What rollout's host reports of a session, against which a fork by replay is checked."""

    requests: int
    """How many requests the episode had had at the fork."""
    entropy: str | None
    """The random bytes that the env was given, which the replay is given too."""
    files: dict[str, str] | None
    """A digest of each file that the episode had written."""
    seeds: str | None
    """A digest of the seeds that the env had given to its random generators."""


@dataclass(eq=False, repr=False, slots=True)
class Journal:
    """An episode's requests as they were sent, and its replies, or digests of the large ones."""

    _dialect: Dialect
    _volatile: Collection[str]
    _requests: list[bytes] = field(default_factory=list)
    _replies: list[bytes | Digests] = field(default_factory=list)
    shares_state: bool = False
    """Whether the episode is a fork, which must keep the hidden state that it shares."""
    is_seeded: bool = False
    """Whether a replay is known to bring back the env's hidden state."""
    deal: Deal | None = None
    """The position of the episode's reset, for an env that counts its resets."""
    is_first_reset: bool = True
    """Whether that reset is the first of its lease."""
    evidence: ForkEvidence | None = None
    start: bytes | None = None
    """In a pack, what makes a replay draw the same random numbers."""

    def __len__(self) -> int:
        return len(self._requests)

    def requests(self) -> Iterator[tuple[Kind, bytes]]:
        for index, body in enumerate(self._requests):
            yield "step" if index else "reset", body

    def before_reset(self, link: Link) -> None:
        """Set what a link to rollout's host sends with the reset, so that a replay starts alike."""
        if isinstance(link, HostLink):
            link.deal, link.is_first_reset = self.deal, self.is_first_reset
            link.entropy = self.evidence.entropy if self.evidence else None
        if isinstance(link, PackedLink):
            link.start = self.start

    def after_reset(self, link: Link) -> None:
        self.start = link.start if isinstance(link, PackedLink) else None

    def record(self, body: bytes, reply: StepResult | EnvError, raw: bytes) -> None:
        self._requests.append(body)
        raw = raw[: self._dialect.summary_bytes or None]
        self._replies.append(
            raw if 0 < len(raw) <= _SMALL_REPLY else digests(reply, self._volatile)
        )

    def copy(self) -> "Journal":
        """Return the journal for a fork of this episode."""
        requests, replies = self._requests.copy(), self._replies.copy()
        return replace(
            self, _requests=requests, _replies=replies, shares_state=True, is_first_reset=True
        )

    def clear(self) -> None:
        self.shares_state, self.evidence, self.start = False, None, None
        self._requests.clear()
        self._replies.clear()

    def difference(self, index: int, reply: StepResult | EnvError, raw: bytes) -> str | None:
        """Return the first field in which `reply` differs from the one recorded at `index`."""
        recorded = self._replies[index]
        if recorded == raw[: self._dialect.summary_bytes or None]:
            return None
        if self._dialect.summary_bytes and (raw or isinstance(recorded, bytes)):
            return "observation"
        if isinstance(recorded, bytes):
            parsed = self._dialect.parse("step" if index else "reset", recorded)
            assert isinstance(parsed, StepResult)
            recorded = digests(parsed, self._volatile)
        return next(differences(recorded, digests(reply, self._volatile)), None)


def calls_tools(requests: Iterable[tuple[Kind, bytes]]) -> bool:
    return any(kind == "step" and is_tool_call(json.loads(body)) for kind, body in requests)


def digests(reply: StepResult | EnvError, volatile: Collection[str] = ()) -> Digests:
    """Return a hash for each field path. They are valid only within this process."""
    if isinstance(reply, EnvError):
        error = {"code": reply.code, "message": reply.details.get("message")}
        return _digests({"error": error}, volatile)
    found = _digests({"metadata": reply.metadata, **reply.observation}, volatile)
    envelope = _digests({"metadata": reply.metadata}, volatile)
    ending = {"reward": reply.reward, "done": reply.done, "truncated": reply.truncated}
    envelope |= _digests(ending, ())
    # Folded in, so that a field of the same name can neither hide these nor be hidden.
    return found | {path: hash((found.get(path), each)) for path, each in envelope.items()}


def differences(one: Mapping[str, object], other: Mapping[str, object]) -> Iterator[str]:
    """Yield the keys whose values differ between two mappings."""
    return (path for path in {**one, **other} if one.get(path) != other.get(path))


def without(fields: dict[str, Any], volatile: Collection[str]) -> dict[str, Any]:
    """Return a copy of `fields` without the dotted paths in `volatile`."""
    for path in volatile:
        fields = _without_path(fields, path.split("."))
    return fields


def _digests(fields: dict[str, Any], volatile: Collection[str]) -> Digests:
    return dict(_flatten(without(fields, volatile), "", _MAX_PATH_DEPTH))


def _without_path(value: Any, path: list[str]) -> Any:
    """Return a copy without `path`, which goes through every item of a list. `*` is any key."""
    if isinstance(value, list):
        return [_without_path(item, path) for item in value]
    if not isinstance(value, dict):
        return value
    name, *rest = path
    if not rest:
        return {key: item for key, item in value.items() if name not in (key, "*")}
    return {
        key: _without_path(item, rest) if name in (key, "*") else item
        for key, item in value.items()
    }


def _flatten(fields: dict[str, Any], prefix: str, depth: int) -> Iterator[tuple[str, int]]:
    for key, value in fields.items():
        path = prefix + key.replace(".", r"\.")
        if type(value) is dict and depth > 1 and 0 < len(value) <= _MAX_KEYS_TO_SPLIT:
            yield from _flatten(value, f"{path}.", depth - 1)
        elif type(value) is str:
            yield path, ~hash(value)  # inverted, so that "1" and 1 differ
        elif type(value) in (dict, list):
            yield path, hash(json.dumps(value, sort_keys=True))
        else:
            yield path, hash(repr(value))
