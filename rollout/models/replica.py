"""One address that serves a model: the connection to it, its health, and what it serves."""

from contextlib import suppress
from dataclasses import dataclass, field
from time import monotonic
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import anyio

from rollout_transports.endpoint import Endpoint
from rollout_transports.errors import ConnectFailed, RolloutError, StepTimeout
from rollout_transports.link import LinkSettings
from rollout_transports.messages import Response
from rollout_transports.wire.routes import Request

from ..episodes.episode import Episode
from ..options import ServerOptions
from ..pool.retries import backoff_of
from .addresses import root_of
from .completion import read_body
from .concurrency import Congestion, QueueTimeouts
from .providers import PROVIDERS, Provider, provider_at
from .refusals import BUSY, rejection

_CHECKS_PER_CHOICE = 64  # episodes, on average


class Identity(NamedTuple):
    """What a server says of itself. `model` and `context` are `None` if it does not say."""

    provider: Provider
    context: int | None
    model: str | None


@dataclass
class ReplicaState:
    """What all the users of a model know about one of its replicas."""

    congestion: Congestion = field(default_factory=Congestion)
    episodes: WeakValueDictionary[int, Episode] = field(default_factory=WeakValueDictionary)
    """The episodes that stay on it, by `id`. One that is abandoned is dropped when it is freed."""
    failures: int = 0
    """How many times in a row it has been found down."""
    retry_at: float = 0.0
    _choices: int = 0

    @property
    def is_up(self) -> bool:
        """Whether it is neither down nor in a pause that it asked for."""
        return not self.failures and not self.congestion.is_paused

    @property
    def is_due_a_try(self) -> bool:
        """Whether it is down, has been left alone for long enough, and is not being tried now."""
        due = max(self.retry_at, self.congestion.paused_until)
        return bool(self.failures) and not self.congestion.slots.held and due <= monotonic()

    def load(self) -> tuple[bool, int, int]:
        """Return whether it is full, and its numbers of unfinished episodes and of requests."""
        self._choices += 1
        # To check every episode for every choice would take quadratic time.
        if self._choices * _CHECKS_PER_CHOICE >= len(self.episodes):
            self._choices = 0
            for key, episode in list(self.episodes.items()):
                if episode.outcome is not None:
                    del self.episodes[key]
        slots = self.congestion.slots
        return slots.held >= slots.size, len(self.episodes), slots.held


class Replica:
    """A connection to one address, with the `state` that it shares with other such connections."""

    def __init__(self, endpoint: Endpoint, options: ServerOptions, state: ReplicaState) -> None:
        from rollout_transports.http_client import HttpClient  # aiohttp is slow to import

        self.endpoint, self.state, self._options = endpoint, state, options
        self.answered = False
        self._http = HttpClient(endpoint, LinkSettings(reply_timeout=options.timeout))
        self._timeouts = QueueTimeouts(options.timeout)
        self._sent_at: dict[anyio.CancelScope, float] = {}
        self._base = root_of(endpoint.address)[-1]

    async def send(self, path: str, body: bytes | None) -> Response:
        """Send one request. A path in `/v1` goes under the base URL, and any other beside it."""
        under = path.startswith("/v1/")
        path = self._base + path[3:] if under else self._base.removesuffix("/v1") + path
        request = Request("GET" if body is None else "POST", path, body)
        with self._timeouts.timeout() as scope:
            self._sent_at[scope] = monotonic()
            self.state.congestion.in_flight.add(scope)
            try:
                response = await self._http.send(request, at_root=True)
                self.answered = True
                return response
            finally:
                self.state.congestion.in_flight.remove(scope)
                del self._sent_at[scope]
        if anyio.current_time() < scope.deadline:
            raise StepTimeout("it has stopped answering; check its log", endpoint=self.endpoint.url)
        raise StepTimeout(
            f"no answer from the model in {self._options.timeout:g} s; "
            "raise timeout or lower concurrency",
            endpoint=self.endpoint.url,
        )

    def seconds_silent(self) -> float:
        """Return for how long it has had a request and has replied to none."""
        oldest = next(iter(self._sent_at.values()), monotonic())
        return monotonic() - max(oldest, self.state.congestion.last_reply)

    def time_out_requests(self) -> None:
        for scope in self._sent_at:
            scope.cancel()

    def note_reply(self) -> None:
        self.state.failures = 0
        self.state.congestion.note_reply()
        self._timeouts.note_reply()

    def slow_down_if_full(self, error: RolloutError) -> None:
        if isinstance(error, ConnectFailed) and error.status in BUSY:
            self.state.congestion.note_refusal(error, backoff_of(self._options.retry))

    def mark_down(self) -> None:
        """Leave the replica alone for a while. Requests that fail together count as one failure."""
        state = self.state
        if not (state.failures and monotonic() < state.retry_at):
            state.failures += 1
            state.retry_at = monotonic() + backoff_of(self._options.retry).pause(state.failures)

    async def identify(self, model: str) -> Identity:
        """Ask the server what it is, and what it serves under this name."""
        listed = await self._get("/v1/models")
        models = listed.get("data") if isinstance(listed, dict) else None
        models = [each for each in models if isinstance(each, dict)] if type(models) is list else []
        # A LoRA adapter's entry has no size, but its base model's has.
        models.sort(key=lambda each: each.get("id") != model)
        size = next(filter(None, (each.get("max_model_len") for each in models)), None)
        named = self._options.provider
        owner = str(named or (models and models[0].get("owned_by")))
        match await self._get("/props") if owner == "llamacpp" else None:
            case {"default_generation_settings": {"n_ctx": found}}:
                size = found or size
        provider = PROVIDERS.get(owner) or provider_at(self.endpoint.address.host, named)
        return Identity(provider, size if type(size) is int else None, _served(models, model))

    async def _get(self, path: str) -> Any:
        """Return the JSON at a path, or `None` if the server has none there."""
        response = await self.send(path, None)
        if response.status in (401, 429) or response.status > 501:
            raise rejection(self.endpoint, response.status, response)
        with suppress(ValueError):
            return read_body(response.body) if response.status == 200 else None

    async def aclose(self) -> None:
        await self._http.aclose()


def _served(models: list[dict[str, Any]], name: str) -> str | None:
    """Return what is served under a name, without its folders, which differ among machines."""
    if not models:
        return None
    if models[0].get("id") != name and len(models) > 1:
        return "other models"
    source = models[0].get("root") or models[0].get("id")  # vLLM's root is what it loaded
    return str(source).rstrip("/").rpartition("/")[2][:200] if source else None
