"""A model behind an OpenAI-compatible endpoint. Failures that may pass are retried."""

import os
from collections.abc import Mapping
from contextlib import AbstractAsyncContextManager, AsyncExitStack
from time import monotonic
from typing import Any

import anyio
from pydantic import ValidationError

from rollout_transports.endpoint import Endpoint, address_of, derive, redact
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
from rollout_transports.http_client import HttpClient
from rollout_transports.link import LinkSettings
from rollout_transports.messages import Response, decode, encode

from ..episodes.episode import Episode
from ..episodes.group import seed_from
from ..episodes.policy import not_timed
from ..pool.settings import backoff_of
from .agent import ContextFull
from .chat import Chat, Messages
from .completion import Completion
from .options import USUAL_KEY_VARIABLE, ModelOptions
from .turn import Turn

_PATH = "/chat/completions"
_CONTEXT_CODES = ("context_length_exceeded", "exceed_context_size_error")  # OpenAI's, llama.cpp's


def with_key(base_url: str | Endpoint, variable: str | None) -> Endpoint:
    """The endpoint, with the key in `variable` as its bearer token."""
    endpoint = base_url if isinstance(base_url, Endpoint) else Endpoint(base_url)
    address, key = address_of(endpoint), os.environ.get(variable or "", "").strip()
    if variable == USUAL_KEY_VARIABLE:
        # Often exported for another service, so it is no reason to refuse a plain-HTTP server.
        key = key if address.keeps_secrets else ""
    elif variable and not key:
        # Not echoed: a common slip is to give the key itself in place of its variable's name.
        raise UsageError("the variable named by api_key_env is unset or empty; export it")
    return derive(endpoint, headers={"Authorization": f"Bearer {key}"}) if key else endpoint


class ServedModel:
    """`request` has the fields of every request, and `limiter` bounds how many are under way."""

    def __init__(
        self,
        endpoint: Endpoint,
        options: ModelOptions,
        request: Mapping[str, Any],
        limiter: AbstractAsyncContextManager[Any],
    ) -> None:
        self._endpoint = endpoint
        self._options = options
        self._request = request
        self._limiter = limiter
        self._http = HttpClient(endpoint, LinkSettings())
        self._answered = False
        prefix = address_of(endpoint).prefix
        self._path = "" if prefix.endswith(_PATH) else _PATH if prefix else f"/v1{_PATH}"

    async def reply(self, chat: Chat) -> Turn:
        return await self.answer(chat.messages(), chat.episode)

    async def answer(self, messages: Messages, episode: Episode) -> Turn:
        request = {**self._request, "messages": messages}
        if (seed := self._options.seed) is not None:
            turn = (episode.task_index, episode.sample, len(episode.steps))
            request["seed"] = seed_from(seed, *turn)
        # Held through the retries too, so that a server that asks for a pause gets one.
        async with AsyncExitStack() as held:
            with not_timed():
                await held.enter_async_context(self._limiter)
            return (await self._complete(encode(request))).turn()

    async def _complete(self, body: bytes) -> Completion:
        try:
            return await self._attempt(body)
        except RolloutError as error:  # the retry deadline counts from here, however long it took
            failed, since = error, monotonic()

        def until() -> float:
            answered = self._answered or not isinstance(failed, ConnectFailed)
            return since + backoff_of(self._options.retry, answered=answered).deadline

        return await backoff_of(self._options.retry).retry(
            lambda: self._attempt(body), when=is_transient, failed=failed, until=until
        )

    async def aclose(self) -> None:
        await self._http.aclose()

    async def _attempt(self, body: bytes) -> Completion:
        timeout, url = self._options.timeout, self._endpoint.url
        try:
            with anyio.fail_after(timeout):
                response = await self._http.fetch(self._path, body)
        except TimeoutError:
            raise StepTimeout(
                f"no answer from the model in {timeout:g} s; raise timeout or lower concurrency",
                endpoint=url,
            ) from None
        self._answered = True
        if response.status != 200:
            error = self._rejection(response)
            error.endpoint, error.status = url, response.status
            raise error
        try:
            completion = Completion.model_validate_json(response.body)
        except ValidationError as error:
            raise ProtocolError(
                f"the reply is not a chat completion ({describe(error)}); check base_url. "
                f"It was: {self._words(response)}",
                endpoint=url,
            ) from None
        if completion.choices[0].finish_reason in ("error", "abort"):  # not the model's doing
            raise ConnectFailed("the model server broke off its reply; check its log", endpoint=url)
        return completion

    def _rejection(self, response: Response) -> RolloutError:
        status = response.status
        if 300 <= status < 400:
            return self._http.rejection(response)
        said = f"the model server answered HTTP {status} ({self._words(response)})"
        if status in (401, 403):
            return AuthFailed(
                f"{said}; check the key in api_key_env, which is sent only over https or loopback"
            )
        if status in (408, 429) or status >= 500:
            advice = "lower concurrency" if status == 429 else "check its log"
            return ConnectFailed(
                f"{said}; {advice}", retry_after=seconds_in(response.headers.get("retry-after"))
            )
        details = _details(response)
        if details.get("code") in _CONTEXT_CODES or details.get("type") in _CONTEXT_CODES:
            return ContextFull(f"{said}; use a longer context or fewer steps")
        return ProtocolError(f"{said}; check the model's name, its options and base_url")

    def _words(self, response: Response) -> str:
        text = str(_details(response).get("message") or response.body.decode(errors="replace"))
        return " ".join(redact(self._endpoint, text)[:300].split()) or "no body"


def _details(response: Response) -> dict[str, Any]:
    try:
        error = decode(response.body).get("error")
    except ProtocolError:
        return {}
    return error if isinstance(error, dict) else {}
