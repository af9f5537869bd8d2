"""Sends requests to a server that speaks OpenAI's API, and retries transient failures."""

import itertools
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack, suppress
from time import monotonic
from typing import Any, TypeAlias, TypeVar

import anyio
from pydantic import ValidationError

from rollout_transports.endpoint import Endpoint, redact
from rollout_transports.errors import (
    AuthFailed,
    ConnectFailed,
    LinkLost,
    ProtocolError,
    RolloutError,
    StepTimeout,
    describe,
    is_transient,
)
from rollout_transports.failures import seconds_in
from rollout_transports.link import LinkSettings
from rollout_transports.messages import Response
from rollout_transports.wire.routes import Request

from ..episodes.episode import Episode, Turn
from ..episodes.pausing import current_call
from ..episodes.policy import CannotPlay, timeout_suspended
from ..options import ServerOptions
from ..pool.retries import backoff_of
from .addresses import root_of
from .budget import Bill, ContextFull, RunBudget, token_counts
from .completion import Billed, ChatCompletion, TokenCompletion, read_body
from .concurrency import Congestion
from .limits import SharedLimits
from .providers import PROVIDERS, Provider, means_a_full_context, provider_at, remedy_for

T = TypeVar("T")
ReplyType: TypeAlias = type[ChatCompletion | TokenCompletion]

_BROKEN_OFF = ("error", "abort", "insufficient_system_resource")
_BUSY = (402, 429, 503)
_TIMED_OUT = (408, 504, 524)  # a gateway's, of which the last is Cloudflare's
_CONTEXT_MARGIN = 8  # tokens, since servers keep a few places of the context free


class ModelServer:
    """A client for one model on one server. `limiter` bounds the requests in flight."""

    def __init__(
        self,
        endpoints: list[Endpoint],
        model: str,
        options: ServerOptions,
        limits: SharedLimits,
    ) -> None:
        from rollout_transports.http_client import HttpClient  # aiohttp is slow to import

        address = (endpoint := endpoints[0]).address
        self.model, self.options = model, options
        self.provider = provider_at(address.host, options.provider)
        self._endpoint = endpoint
        self._limiter, self._congestion = limits.slots, Congestion()
        self._budget = limits.budget or RunBudget.of(options)
        self._http = HttpClient(endpoint, LinkSettings(reply_timeout=options.timeout))
        self._answered = False
        self._base = root_of(address)[-1]
        self._identity: tuple[Provider, int | None] | None = None
        self._identifying = anyio.Lock()

    async def complete(
        self,
        path: str,
        body: bytes,
        reply_type: ReplyType,
        episode: Episode,
        prompt_tokens: int | None = None,
    ) -> Turn:
        """Post a request, and return the reply. Each attempt's tokens add to `episode.usage`."""
        tries = itertools.count()

        async def attempt() -> Turn:
            try:
                async with self._budget.request(episode, self.options, len(body)) as bill:
                    with bill.in_flight(is_retry=next(tries) > 0):
                        response = await self._send(path, body)
                    turn = self._read(response, reply_type, episode, bill)
                    bill.note_turn(turn, prompt_tokens)
                    return turn
            except RolloutError as error:
                error.endpoint = self._endpoint.url
                # Long replies fail in these ways most, so a retry favours short ones.
                timed_out = error.status in _TIMED_OUT
                episode.redrawn |= timed_out or isinstance(error, StepTimeout | LinkLost)
                raise

        # The slots are held through the retries, so that a server that asks for a pause gets one.
        async with AsyncExitStack() as held:
            with timeout_suspended():
                while True:
                    await self._limiter.acquire()
                    held.callback(self._limiter.release)
                    await held.enter_async_context(self._congestion.slots)
                    if not (call := current_call()) or call.gate.is_open:
                        break
                    await held.aclose()
                    await call.wait_out_pause()
            return await self._with_retries(attempt)

    async def identify(self) -> tuple[Provider, int | None]:
        """Return the provider and the context size that the server reports. It is asked once."""
        async with self._identifying:
            self._identity = self._identity or await self._with_retries(self._identify)
        return self._identity

    async def check_cut(self, turn: Turn, asked: int | None) -> None:
        """Raise if the turn was cut neither at the `asked` length nor by a full context."""
        (prompt, completion), size = token_counts(turn), None
        reached = asked and (completion >= asked or turn.usage is None)  # then it is an estimate
        if turn.finish_reason != "length" or reached:
            return
        with suppress(RolloutError):
            _, size = await self.identify()
        if not (prompt + completion >= size - _CONTEXT_MARGIN if size else asked):
            raise ProtocolError(
                f"the model server cut a reply at {completion:,} tokens, by a limit of its own; "
                "set --max-tokens (max_tokens=) to a length that it allows",
                endpoint=self._endpoint.url,
            )

    async def _identify(self) -> tuple[Provider, int | None]:
        listed = await self._get("/v1/models")
        models = listed.get("data") if isinstance(listed, dict) else None
        models = [each for each in models if isinstance(each, dict)] if type(models) is list else []
        # A LoRA adapter's entry has no size, but its base model's has.
        models.sort(key=lambda each: each.get("id") != self.model)
        size = next(filter(None, (each.get("max_model_len") for each in models)), None)
        owner = str(self.options.provider or (models and models[0].get("owned_by")))
        match await self._get("/props") if owner == "llamacpp" else None:
            case {"default_generation_settings": {"n_ctx": found}}:
                size = found or size
        return PROVIDERS.get(owner, self.provider), size if type(size) is int else None

    async def _get(self, path: str) -> Any:
        """Return the JSON at a path, or `None` if the server has none there."""
        response = await self._send(path, None)
        if response.status in (401, 429) or response.status > 501:
            raise self._rejection(response.status, response)
        with suppress(ValueError):
            return read_body(response.body) if response.status == 200 else None

    async def aclose(self) -> None:
        await self._http.aclose()

    async def _with_retries(self, attempt: Callable[[], Awaitable[T]]) -> T:
        try:
            return await attempt()
        except RolloutError as error:  # the retry deadline counts from here, however long it took
            failed, since = error, monotonic()

        def until() -> float:
            answered = self._answered or not isinstance(failed, ConnectFailed)
            # A server that is answering others is full and not down, so this one will get in.
            start = max(since, self._congestion.last_reply) if failed.status in _BUSY else since
            return start + backoff_of(self.options.retry, answered=answered).deadline

        return await backoff_of(self.options.retry).retry(
            attempt, when=is_transient, failed=failed, until=until
        )

    async def _send(self, path: str, body: bytes | None) -> Response:
        """Send one request. A path in `/v1` goes under the base URL, and any other beside it."""
        under = path.startswith("/v1/")
        path = self._base + path[3:] if under else self._base.removesuffix("/v1") + path
        with self._congestion.timeout(timeout := self.options.timeout):
            request = Request("GET" if body is None else "POST", path, body)
            response = await self._http.send(request, at_root=True)
            self._answered = True
            return response
        raise StepTimeout(
            f"no answer from the model in {timeout:g} s; raise timeout or lower concurrency",
            endpoint=self._endpoint.url,
        )

    def _read(
        self, response: Response, reply_type: ReplyType, episode: Episode, bill: Bill
    ) -> Turn:
        if response.status == 429:
            bill.note_rate_limited()
        if response.status != 200:
            raise self._rejection(response.status, response)
        try:
            reply = read_body(response.body)
            bill.note_usage(billed := Billed.model_validate(reply).counts() or {})
            began = bool(billed.get("completion"))  # perhaps only on hidden reasoning
            if error := _error_in(reply):  # a gateway may report one inside a 200
                code = error.get("code")
                may_be_transient = code or error.get("type") or reply.get("choices")
                may_be_transient = may_be_transient and not means_a_full_context(error)
                match reply:
                    case {"choices": [{"message": {"content": str(text)}}, *_]} if text:
                        began = True
                episode.redrawn |= began and bool(may_be_transient)
                status = (
                    code if type(code) is int and code >= 400 else 502 if may_be_transient else 200
                )
                raise self._rejection(status, response)
            turn = reply_type.model_validate(reply).turn()
        except RolloutError:
            raise
        except ValueError as error:
            why = describe(error) if isinstance(error, ValidationError) else "it is not JSON"
            raise ProtocolError(
                f"the reply is not a chat completion ({why}); check base_url. "
                f"It was: {self._message_in(response)}"
            ) from None
        wrote = bool(turn.text or turn.reasoning or turn.tool_calls or turn.completion_ids)
        if turn.finish_reason in _BROKEN_OFF or not (wrote or turn.finish_reason):
            episode.redrawn |= wrote or began
            why = turn.finish_reason or "it is empty"
            raise ConnectFailed(f"the model server broke off its reply ({why}); check its log")
        self._congestion.note_reply(self.options.timeout)
        return turn

    def _rejection(self, status: int, response: Response) -> RolloutError:
        is_redirect = 300 <= status < 400
        error = self._http.rejection(response) if is_redirect else self._refusal(status, response)
        error.endpoint, error.status = self._endpoint.url, status
        return error

    def _refusal(self, status: int, response: Response) -> RolloutError:
        """Return the error for a status. Its class decides whether the request is retried."""
        details, words = _error_details(response), self._message_in(response)
        said = f"the model server answered HTTP {status} ({words})"
        pause, codes = _retry_after(response), (details.get("code"), details.get("type"))
        if (status == 402 and pause is None) or "insufficient_quota" in codes:
            return CannotPlay(f"{said}; its quota is spent, so add credit and run it again")
        if status == 403 and details.get("metadata"):  # OpenRouter's moderation or guardrails
            return ProtocolError(f"{said}; the provider will not take this chat")
        if status in (401, 403):
            return AuthFailed(
                f"{said}; name the variable that holds its key with --api-key-env (api_key_env=), "
                "and any header that it goes in with --api-key-header. Unless it is named, "
                "OPENAI_API_KEY is sent only to OpenAI and to OPENAI_BASE_URL"
            )
        if status != 429 and means_a_full_context(details):
            return ContextFull(f"{said}; use a longer context, fewer steps or a lower max_tokens")
        if status in _BUSY:
            self._congestion.note_refusal()
        if status in (402, 408, 429) or status >= 500:
            advice = "lower concurrency" if status in (402, 429) else "check its log"
            return ConnectFailed(f"{said}; {advice}", retry_after=pause)
        return ProtocolError(f"{said}; {remedy_for(words)}")

    def _message_in(self, response: Response) -> str:
        """Return the server's error message, shortened and without secrets."""
        text = str(
            _error_details(response).get("message") or response.body.decode(errors="replace")
        )
        return " ".join(redact(self._endpoint, text)[:300].split()) or "no body"


def _error_in(reply: Any) -> dict[str, Any] | None:
    """Return the error object in a reply's JSON, wherever the provider puts it."""
    match reply:
        case {"error": error} if error:
            return error if isinstance(error, dict) else {"message": error}
        case {"choices": [dict(choice), *_]} if choice.get("error"):
            return _error_in(choice)
        case [dict(first), *_]:  # Gemini wraps its error in a list
            return _error_in(first)
    return None


def _error_details(response: Response) -> dict[str, Any]:
    with suppress(ValueError):
        reply = read_body(response.body)
        return _error_in(reply) or (reply if isinstance(reply, dict) else {})
    return {}


def _retry_after(response: Response) -> float | None:
    if (milliseconds := response.headers.get("retry-after-ms", "")).replace(".", "", 1).isdecimal():
        return float(milliseconds) / 1000
    return seconds_in(response.headers.get("retry-after"))
