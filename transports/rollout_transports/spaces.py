"""Finds a Hugging Face Space's host through the Hub, and waits until the Space is awake."""

import os
import re
from time import monotonic
from typing import Any

import anyio

from .auth import hub_token, is_hugging_face
from .backoff import Backoff
from .concurrency import uninterrupted
from .endpoint import Endpoint, redact
from .errors import AuthFailed, ConnectFailed, LinkLost, ProtocolError, RolloutError
from .events import StartupWait
from .failures import pause_asked
from .http_client import HttpClient
from .link import LinkSettings
from .messages import Response, decode

_NO_ACCESS = (401, 403, 404)
_MAX_CONNECT_FAILURES = 3  # Hugging Face's proxy answers even for a sleeping Space
_BACKOFF = Backoff(0.25, 5)
_MAX_HUB_PAUSE = 30

_BROKEN = "the Space is broken: {}; its owner must read the logs on its page and fix it"
_FATAL_STAGES = {
    "PAUSED": "the Space is paused; only its owner can restart it, or duplicate it for yourself",
    "STOPPED": "the Space is stopped and did not wake; restart it from its page",
    "DELETING": "the Space is being deleted; use another",
    "BUILD_ERROR": _BROKEN.format("its build failed"),
    "RUNTIME_ERROR": _BROKEN.format("its app crashed"),
    "CONFIG_ERROR": _BROKEN.format("its configuration is wrong"),
    "NO_APP_FILE": _BROKEN.format("it has no app file"),
}


async def wake(endpoint: Endpoint, *, timeout: float, connect_timeout: float) -> Endpoint:
    """Return the endpoint at the Space's own host, once that answers.

    Raises:
        ConnectFailed: The Space is paused or broken, or is not up within `timeout` seconds.
        AuthFailed: The Space is private or does not exist.
        ProtocolError: The Space was renamed, or `HF_ENDPOINT` is not a Hub.
    """
    waker = _Waker(endpoint, timeout, connect_timeout)
    with anyio.move_on_after(timeout):
        return await waker.run()
    raise waker.timeout_error()


class _Waker:
    """Polls one Space, and asks the Hub for its stage so that a hopeless wait ends early."""

    def __init__(self, space: Endpoint, timeout: float, connect_timeout: float) -> None:
        self._space = space
        self._settings = LinkSettings(connect_timeout=connect_timeout)
        self._wait = StartupWait("waiting_for_space", space.url, timeout)
        self._hub: Endpoint | None = None
        self._hub_due = 0.0
        self._stage: str | None = None
        self._state = "no answer"
        self._status: int | None = None
        self._failures = 0
        self._connect_failures = 0

    async def run(self) -> Endpoint:
        host = self._space if "://" in self._space.url else await self._find_host()
        while not await self._is_up(host, reply := await self._get(host, "/health")):
            # STOPPED may be sleep, which the request above ends, so check it after a refresh.
            if self._stage != "STOPPED":
                self._check_stage()
            await self._pause(reply, "the Space")
            await self._refresh_stage()
        return host

    def timeout_error(self) -> ConnectFailed:
        return ConnectFailed(
            f"the Space was not up within {self._wait.timeout:g} s ({self._state}); see on its "
            "page whether it is paused or broken, or else raise the startup timeout",
            status=self._status,
            endpoint=self._space.url,
        )

    async def _find_host(self) -> Endpoint:
        info = await self._ask_hub()
        runtime, url = info.get("runtime"), info.get("host")
        self._stage = _stage_in(runtime)
        if not isinstance(url, str) or "://" not in url:
            self._check_stage()
            url = f"https://{re.sub('[^a-z0-9]', '-', self._space.url.lower())}.hf.space"
        host = self._space.derive(url=url)
        # A public Space is somebody else's code, so it never sees the token.
        is_private = info.get("private") is True and self._hub and self._hub.request_headers()
        return host.with_hub_login() if is_private and is_hugging_face(host.address) else host

    async def _ask_hub(self) -> dict[str, Any]:
        url = os.environ.get("HF_ENDPOINT") or "https://huggingface.co"
        self._hub = hub = Endpoint(url, ca_file=self._space.ca_file)
        token = self._token() if is_hugging_face(hub.address) else None
        while True:
            reply = await self._get(self._hub, f"/api/spaces/{self._space.url}")
            status = reply.status if reply else None
            if status in (*_NO_ACCESS, 429) and token and self._hub is hub:
                self._hub = Endpoint(url, token=token, ca_file=self._space.ca_file)
                if status != 429:
                    continue
            if reply is None or reply.status == 429 or reply.status >= 500:
                await self._pause(reply, "the Hub")
            elif info := _json_in(reply) if status == 200 else None:
                return info
            else:
                raise self._not_found(reply, had_token=self._hub is not hub)

    def _token(self) -> str | None:
        """Return the token for the Hub: the endpoint's if it is Hugging Face's, else the login."""
        own = {name.lower(): value for name, value in self._space.request_headers().items()}
        given = own.get("authorization", "").removeprefix("Bearer ")
        return given if given.startswith("hf_") else hub_token()

    def _not_found(self, reply: Response, *, had_token: bool) -> RolloutError:
        assert self._hub is not None
        origin: dict[str, Any] = {"endpoint": self._space.url, "status": reply.status}
        if reply.status in _NO_ACCESS:
            if had_token:
                fix = "that the token is valid and may read it"
            elif is_hugging_face(self._hub.address):
                fix = "set HF_TOKEN to a token that may read it, or run `hf auth login`"
            else:
                fix = "unset HF_ENDPOINT, since HF_TOKEN goes only to Hugging Face"
            return AuthFailed(
                f"the Space is private or does not exist; check its name, and {fix}", **origin
            )
        if moved := re.search(r"/api/spaces/([\w.-]+/[\w.-]+)", reply.headers.get("location", "")):
            name = redact(self._hub, moved[1])
            return ProtocolError(f"the Space is now called {name}; use that name", **origin)
        return ProtocolError(
            f"{self._hub.url} did not answer as the Hub does (HTTP {reply.status}); check "
            "HF_ENDPOINT, or give the Space's own https://....hf.space address",
            **origin,
        )

    async def _is_up(self, host: Endpoint, reply: Response | None) -> bool:
        if reply is None or reply.status in (408, 429) or reply.status >= 500:
            return False
        says_ok = reply.body.strip(b'" \r\n').lower() in (b"ok", b"healthy")
        if reply.status not in (200, 404) or says_ok or _json_in(reply) is not None:
            return True  # the app itself answered, and the pool will report a refusal
        # An app written by hand may have no /health, or answer it with its front page.
        if reply.status == 404 and self._stage == "RUNNING":
            return True
        api = await self._get(host, "/openapi.json") if self._stage in (None, "RUNNING") else None
        if api and api.status == 200 and "paths" in (_json_in(api) or ()):
            return True
        if reply.status == 404 and self._hub is None:
            raise AuthFailed(
                "the Space is private or does not exist; check the address, and name it as "
                "owner/space so that HF_TOKEN is used, or give a token that may read it",
                status=404,
                endpoint=self._space.url,
            )
        return False

    def _check_stage(self) -> None:
        if reason := _FATAL_STAGES.get(self._stage or ""):
            raise ConnectFailed(reason, permanent=True, endpoint=self._space.url)

    async def _refresh_stage(self) -> None:
        """Ask the Hub for the stage, ever more rarely, since its API is rate limited."""
        if self._hub is None or monotonic() < self._hub_due:
            return
        failures, path = self._connect_failures, f"/api/spaces/{self._space.url}/runtime"
        self._connect_failures = 0
        reply = await self._get(self._hub, path)
        self._connect_failures = failures
        asked = pause_asked(reply.status, reply.headers) if reply else None
        self._hub_due = monotonic() + max(min(self._wait.elapsed, _MAX_HUB_PAUSE), asked or 0)
        if reply and reply.status == 200:
            self._stage = _stage_in(_json_in(reply))
            if self._stage == "STOPPED":
                self._check_stage()

    async def _pause(self, reply: Response | None, who: str) -> None:
        self._status = reply.status if reply else None
        asked = pause_asked(reply.status, reply.headers) if reply else None
        if self._status == 429:
            self._state = f"{who} is limiting requests"
            if asked and asked >= self._wait.left:
                raise ConnectFailed(
                    f"{self._state} (HTTP 429) and asks for a pause of {asked:.0f} s, which is "
                    "past the startup timeout; try again later",
                    retry_after=asked,
                    status=429,
                    endpoint=self._space.url,
                )
        elif self._stage not in (None, "RUNNING"):
            self._state = f"its stage is {self._stage}"
        elif self._status == 200:
            self._state = f"{who} answers /health with a page, not as an OpenEnv server"
        else:
            self._state = f"{who} answers HTTP {self._status}" if reply else f"{who} is silent"
        self._wait.report(self._state)
        self._failures += 1
        await anyio.sleep(max(_BACKOFF.pause(self._failures), asked or 0))

    async def _get(self, endpoint: Endpoint, path: str) -> Response | None:
        """Return the response to a GET, or `None` if none came."""
        client = HttpClient(endpoint, self._settings)
        try:
            # Longer than a connection may take, so that a failure to connect is seen as such.
            with anyio.move_on_after(2 * self._settings.connect_timeout):
                reply = await client.fetch(path)
                self._connect_failures = 0
                return reply
        except ConnectFailed as error:
            self._connect_failures += 1
            if error.permanent or self._connect_failures >= _MAX_CONNECT_FAILURES:
                raise
        except LinkLost:
            pass
        finally:
            await uninterrupted(client.aclose())
        return None


def _json_in(reply: Response) -> dict[str, Any] | None:
    try:
        return decode(reply.body)
    except ProtocolError:
        return None


def _stage_in(runtime: object) -> str | None:
    stage = runtime.get("stage") if isinstance(runtime, dict) else None
    return stage[:40] if isinstance(stage, str) else None
