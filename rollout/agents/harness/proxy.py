"""The loopback server through which agents reach their model and their env."""

import hmac
import secrets
from collections.abc import Iterator
from contextlib import AsyncExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any, Protocol, Self

from aiohttp import web

from rollout_envs.listening import listen
from rollout_envs.serving import running
from rollout_transports.concurrency import run_concurrently
from rollout_transports.messages import encode

from ...episodes.episode import Turn
from ...models.apis.call import Api, CallFailed, ModelCall
from ...models.apis.paths import APIS
from ...models.completion import read_body
from .mcp import Playable, answer_rpc

MAX_REQUEST_BYTES = 128 * 2**20
_IDLE_SECONDS = 30  # then the connection of a client that an agent never closed is dropped
# rollout has already retried whatever can be retried. Both vendors' SDKs obey this header.
_NO_RETRY = {"x-should-retry": "false"}
_WRONG_KEY = (
    "this address and key are not those of one episode in play; make the agent's client anew in "
    "each episode, with the base URL and the key that it is given"
)


class Served(Playable, Protocol):
    """An episode, as the proxy sees it."""

    @property
    def model(self) -> str:
        """The model's name."""

    async def answer(self, call: ModelCall) -> Turn:
        """Return the model's reply, or raise `CallFailed`. A client that hangs up cancels it."""

    def note_refusal(self, failure: CallFailed) -> None:
        """Take note of a call that was refused before it came to `answer`."""


@dataclass(frozen=True)
class Addresses:
    """Where one episode's agent finds its model and its env. They are valid for that episode."""

    base_url: str
    api_key: str = field(repr=False)
    mcp_url: str = field(repr=False)
    """It holds the key, since an MCP client is often given nothing but a URL."""


@dataclass(slots=True)
class _Entry:
    """An episode that is being served, with its key and the state of each API that it has used."""

    episode: Served
    key: str
    apis: dict[str, Api] = field(default_factory=dict)

    def accepts(self, key: str) -> bool:
        return hmac.compare_digest(key.encode(errors="replace"), self.key.encode())


class Proxy:
    """Serves any number of episodes on one port, each under a path of its own."""

    def __init__(self) -> None:
        self._entries: dict[str, _Entry] = {}
        self.stale_requests = 0
        """How many calls have come to the address of an episode that had ended."""

    async def __aenter__(self) -> Self:
        app = web.Application(
            client_max_size=MAX_REQUEST_BYTES, handler_args={"keepalive_timeout": _IDLE_SECONDS}
        )
        app.router.add_route("*", "/{episode}/{path:.*}", self._handle)
        async with AsyncExitStack() as stack:
            listener = listen("127.0.0.1", 0)
            stack.enter_context(listener.socket)
            await stack.enter_async_context(running(app, listener))
            self._url, self._opened = listener.url, stack.pop_all()
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await self._opened.aclose()

    @contextmanager
    def serving(self, episode: Served) -> Iterator[Addresses]:
        """Serve the episode until the block ends, at a new address and with a new key."""
        name, key = secrets.token_hex(8), f"sk-{secrets.token_hex(24)}"
        self._entries[name] = _Entry(episode, key)
        try:
            yield Addresses(f"{self._url}/{name}/v1", key, f"{self._url}/{name}/{key}/mcp")
        finally:
            del self._entries[name]

    async def _handle(self, request: web.Request) -> web.Response:
        entry = self._entries.get(request.match_info["episode"])
        path = request.match_info["path"].rstrip("/")
        self.stale_requests += entry is None and request.method == "POST"
        if path.endswith("/mcp"):
            if entry is None or not entry.accepts(path.removesuffix("/mcp")):
                return web.Response(status=404, text="this is the MCP URL of no episode in play")
            return await _serve_mcp(request, entry)
        # Anthropic's clients add a /v1 of their own to the base URL.
        path = path.removeprefix("v1/").removeprefix("v1/")
        try:
            if entry is None or not any(map(entry.accepts, _keys_in(request))):
                refusal = CallFailed(_WRONG_KEY, 401, "invalid_api_key")
                if entry:
                    entry.episode.note_refusal(refusal)
                raise refusal
            return await _serve_model(request, entry, path)
        except CallFailed as failure:
            body = APIS.get(path, APIS["chat/completions"])().error(failure)
            return _response(body, status=failure.status, headers=_NO_RETRY)


def _keys_in(request: web.Request) -> Iterator[str]:
    """Yield the key in the header of OpenAI, of Anthropic and of Azure."""
    yield request.headers.get("Authorization", "").rpartition(" ")[2]
    yield request.headers.get("x-api-key", "")
    yield request.headers.get("api-key", "")


async def _serve_model(request: web.Request, entry: _Entry, path: str) -> web.Response:
    episode = entry.episode
    if (request.method, path) == ("GET", "models"):
        model = {"id": episode.model, "object": "model", "created": 0, "owned_by": "rollout"}
        return _response(encode({"object": "list", "data": [model]}))
    if request.method != "POST" or path.endswith("count_tokens"):  # clients do without these
        raise _not_served()
    try:
        if path not in APIS:
            raise _not_served()
        api = entry.apis.get(path) or entry.apis.setdefault(path, APIS[path]())
        call = api.read(await _json_in(request))
    except CallFailed as failure:
        episode.note_refusal(failure)
        raise
    if call.choices == 1:
        turns = [await episode.answer(call)]
    else:
        turns = await run_concurrently(episode.answer(call) for _ in range(call.choices))
    body = api.reply(call, turns, episode.model)
    return _response(body, "text/event-stream") if call.stream else _response(body)


def _not_served() -> CallFailed:
    return CallFailed(f"a harness serves only POST to /v1/{', /v1/'.join(APIS)}", 404)


async def _serve_mcp(request: web.Request, entry: _Entry) -> web.Response:
    if request.method != "POST":  # there is no stream of notifications, and no session to end
        return web.Response(status=405, headers={"Allow": "POST"})
    try:
        reply = await answer_rpc(entry.episode, await _json_in(request))
    except CallFailed as failure:
        return web.Response(status=failure.status, text=str(failure))
    return web.Response(status=202) if reply is None else _response(encode(reply))


async def _json_in(request: web.Request) -> Any:
    try:
        return read_body(await request.read())
    except web.HTTPRequestEntityTooLarge:
        limit = MAX_REQUEST_BYTES >> 20
        raise CallFailed(f"the request is over {limit} MiB; send a shorter one", 413) from None
    except ValueError:
        raise CallFailed("the request's body is not JSON, or is nested too deeply") from None


def _response(body: bytes, kind: str = "application/json", **more: Any) -> web.Response:
    return web.Response(body=body, content_type=kind, **more)
