"""Requests to a server that speaks OpenAI's API. Failures that may pass are retried."""

import os
from collections.abc import Awaitable, Callable
from contextlib import AbstractAsyncContextManager, AsyncExitStack, suppress
from functools import partial
from time import monotonic
from typing import Any, TypeVar

import anyio
from pydantic import SecretStr, ValidationError

from rollout_transports.endpoint import Endpoint, address_of, derive, redact, with_ca_file
from rollout_transports.errors import (
    AuthFailed,
    ConnectFailed,
    ProtocolError,
    RolloutError,
    StepTimeout,
    UsageError,
    describe,
    is_transient,
)
from rollout_transports.failures import seconds_in
from rollout_transports.link import LinkSettings
from rollout_transports.messages import Response
from rollout_transports.wire.routes import Request

from ..episodes.episode import Turn
from ..episodes.pausing import current_call
from ..episodes.policy import CannotPlay, not_timed
from ..pool.settings import backoff_of
from .agent import ContextFull
from .budget import RunBudget
from .completion import Billed, ChatCompletion, IdsCompletion, read_body
from .options import USUAL_KEY_VARIABLE, JudgeOptions
from .providers import FLAT, means_a_full_context, provider_at, remedy_for

T = TypeVar("T")

CHAT = "/v1/chat/completions"
_BROKEN_OFF = ("error", "abort", "insufficient_system_resource")


def endpoint_for(base_url: str | Endpoint, options: JudgeOptions) -> Endpoint:
    """With its key and its certificate authority."""
    endpoint = base_url if isinstance(base_url, Endpoint) else Endpoint(base_url)
    endpoint = with_ca_file(endpoint, options.ca_file) if options.ca_file else endpoint
    variable, address = options.api_key_env, address_of(endpoint)
    key = os.environ.get(variable or "", "").strip()
    if variable == USUAL_KEY_VARIABLE:
        # Often exported for another service, so it is no reason to refuse a plain-HTTP server.
        key = key if address.keeps_secrets else ""
    elif variable and not key:
        # Not echoed: a common slip is to give the key itself in place of its variable's name.
        raise UsageError("the variable named by api_key_env is unset or empty; export it")
    # Azure takes a key under its own header, and a token of its directory as a bearer.
    usual = (
        None if key.startswith("eyJ") else provider_at(address.host, options.provider).key_header
    )
    header = options.api_key_header or usual
    headers = {header: SecretStr(key)} if header else {"Authorization": SecretStr(f"Bearer {key}")}
    return derive(endpoint, headers=headers) if key else endpoint


class ModelServer:
    """`limiter` bounds how many requests are under way."""

    def __init__(
        self,
        endpoint: Endpoint,
        options: JudgeOptions,
        limiter: AbstractAsyncContextManager[Any],
        budget: RunBudget | None = None,
    ) -> None:
        from rollout_transports.http_client import HttpClient  # aiohttp is slow to import

        address = address_of(endpoint)
        self.options = options
        self.provider = provider_at(address.host, options.provider)
        self._endpoint = endpoint
        self._limiter = limiter
        self._budget = budget or RunBudget(None)
        self._http = HttpClient(endpoint, LinkSettings(reply_timeout=options.timeout))
        self._answered = False
        self._base = address.prefix.removesuffix("/chat/completions") if address.prefix else "/v1"

    async def complete(
        self,
        path: str,
        body: bytes,
        kind: type[ChatCompletion | IdsCompletion],
        usage: dict[str, int],
    ) -> Turn:
        """Every attempt's tokens are added to `usage`."""
        # Held through the retries too, so that a server that asks for a pause gets one.
        async with AsyncExitStack() as held:
            with not_timed():
                await held.enter_async_context(self._limiter)
                while (call := current_call()) and not call.gate.is_open:
                    await held.aclose()
                    await call.sit_out()
                    await held.enter_async_context(self._limiter)
            return await self._patiently(partial(self._attempt, path, body, kind, usage))

    async def describe(self, path: str) -> Any:
        """The JSON at a path, or `None` if the server has none there."""

        async def attempt() -> Any:
            response = await self._send(path, None)
            if response.status in (401, 403, 429) or response.status > 501:
                raise self._rejection(response.status, response)
            with suppress(ValueError):
                return read_body(response.body) if response.status == 200 else None

        return await self._patiently(attempt)

    def spend(self, usage: dict[str, int], counts: dict[str, int]) -> None:
        for name, count in counts.items():
            usage[name] = usage.get(name, 0) + count
            self._budget.spent += count

    async def aclose(self) -> None:
        await self._http.aclose()

    async def _patiently(self, attempt: Callable[[], Awaitable[T]]) -> T:
        try:
            return await attempt()
        except RolloutError as error:  # the retry deadline counts from here, however long it took
            failed, since = error, monotonic()

        def until() -> float:
            answered = self._answered or not isinstance(failed, ConnectFailed)
            return since + backoff_of(self.options.retry, answered=answered).deadline

        return await backoff_of(self.options.retry).retry(
            attempt, when=is_transient, failed=failed, until=until
        )

    async def _send(self, path: str, body: bytes | None) -> Response:
        """A path under `/v1` is under the base URL, and any other is beside that."""
        under = path.startswith("/v1/")
        path = self._base + path[3:] if under else self._base.removesuffix("/v1") + path
        with anyio.move_on_after(timeout := self.options.timeout):
            request = Request("GET" if body is None else "POST", path, body)
            response = await self._http.send(request, at_root=True)
            self._answered = True
            return response
        raise StepTimeout(
            f"no answer from the model in {timeout:g} s; raise timeout or lower concurrency",
            endpoint=self._endpoint.url,
        )

    async def _attempt(
        self,
        path: str,
        body: bytes,
        kind: type[ChatCompletion | IdsCompletion],
        usage: dict[str, int],
    ) -> Turn:
        self._budget.require_some()
        response = await self._send(path, body)
        if response.status != 200:
            raise self._rejection(response.status, response)
        try:
            reply = read_body(response.body)
            self.spend(usage, Billed.model_validate(reply).counts() or {})
            if error := _error_in(reply):  # a gateway's, after it had begun to answer
                code = error.get("code")
                may_pass = code or error.get("type") or reply.get("choices")
                may_pass = may_pass and not means_a_full_context(error)
                status = code if type(code) is int and code >= 400 else 502 if may_pass else 200
                raise self._rejection(status, response)
            turn = kind.model_validate(reply).turn()
        except RolloutError:
            raise
        except ValueError as error:
            why = describe(error) if isinstance(error, ValidationError) else "it is not JSON"
            raise ProtocolError(
                f"the reply is not a chat completion ({why}); check base_url. "
                f"It was: {self._words(response)}",
                endpoint=self._endpoint.url,
            ) from None
        if turn.finish_reason in _BROKEN_OFF:  # not the model's doing
            raise ConnectFailed(
                f"the model server broke off its reply ({turn.finish_reason}); check its log",
                endpoint=self._endpoint.url,
            )
        return turn

    def _rejection(self, status: int, response: Response) -> RolloutError:
        error = (
            self._http.rejection(response)
            if 300 <= status < 400
            else self._refusal(status, response)
        )
        error.endpoint, error.status = self._endpoint.url, status
        return error

    def _refusal(self, status: int, response: Response) -> RolloutError:
        details, words = _details(response), self._words(response)
        said = f"the model server answered HTTP {status} ({words})"
        if status == 402 or "insufficient_quota" in (details.get("code"), details.get("type")):
            return CannotPlay(f"{said}; its quota is spent, so add credit and run it again")
        if status in (401, 403):
            return AuthFailed(
                f"{said}; check the key in api_key_env, which is sent only over https or loopback, "
                "and name any header that it goes in with --api-key-header (api_key_header=)"
            )
        if status in (408, 429) or status >= 500:
            advice = "lower concurrency" if status == 429 else "check its log"
            return ConnectFailed(f"{said}; {advice}", retry_after=_pause_asked(response))
        if means_a_full_context(details):
            return ContextFull(f"{said}; use a longer context or fewer steps")
        return ProtocolError(f"{said}; {remedy_for(words)}")

    def _words(self, response: Response) -> str:
        text = str(_details(response).get("message") or response.body.decode(errors="replace"))
        return " ".join(redact(self._endpoint, text)[:300].split()) or "no body"


def _error_in(reply: Any) -> dict[str, Any] | None:
    match reply:
        case {"error": error} if error:
            return error if isinstance(error, dict) else {"message": error}
        case {"choices": [dict(choice), *_]} if choice.get("error"):
            return _error_in(choice)
    return None


def _details(response: Response) -> dict[str, Any]:
    with suppress(ValueError):
        reply = read_body(response.body)
        return _error_in(reply) or ({**reply, FLAT: True} if isinstance(reply, dict) else {})
    return {}


def _pause_asked(response: Response) -> float | None:
    if (milliseconds := response.headers.get("retry-after-ms", "")).replace(".", "", 1).isdecimal():
        return float(milliseconds) / 1000
    return seconds_in(response.headers.get("retry-after"))
