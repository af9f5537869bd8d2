"""Carries many sessions over one WebSocket, to one process of a host that this process started.

A pack's socket is an ordinary kept session of the host, so a batch that is resent runs once. Its
messages are binary, in `marshal`'s format:

- A request maps each session's number to a step's action, to `None` to close the session, or to
  `(kind, body, is_first_reset, number_in_series, start)`.
- A reply is a list of the replies to those, in order, and a dict with the `start` of each reset.
  After a while or at a size the host answers what it has run, and the rest is sent again.
"""

import asyncio
import itertools
import marshal
import secrets
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from . import hosting
from .backoff import Backoff
from .concurrency import run_concurrently
from .connector import Connector
from .dialects import Dialect
from .endpoint import Endpoint
from .errors import ConnectFailed, LinkLost, RolloutError
from .host_connector import HostConnector, HostLink, HostSocket
from .link import Answer, Link, LinkSettings, Receiver
from .messages import Kind, Reply, decode, reply_too_big
from .websocket import STOCK_REQUEST_LIMIT, WebSocketLink, request_too_big

MAX_BATCH_BYTES = 2**17
"""A batch, or its reply, ends with the message that takes it past this size."""
PROOF = secrets.token_urlsafe(24)
"""Our hosts answer a handshake with this. No other server may send a pack's replies, since reading
them can run code, and another user could take the port of a host that has died."""

_MAX_REQUEST_BYTES = STOCK_REQUEST_LIMIT - 2 * MAX_BATCH_BYTES
_RESTARTING = 1012  # the close code that tells a session that its own request was not the cause


class PackedLink(HostLink):
    """One session of a pack. The pack's socket has the pings and the timeout for all of them."""

    start: bytes | None = None
    """What the latest episode's random draws follow from. A replay sends it with its reset."""

    def __init__(self, pack: "_Pack", number: int, connector: Connector) -> None:
        super().__init__(connector.endpoint, connector.settings, connector.links)
        self._pack, self._number = pack, number

    @property
    def ended_by_neighbour(self) -> bool:
        """Whether another session's request crashed or hung the process."""
        return isinstance(self.error, LinkLost) and self.error.close_code == _RESTARTING

    def send(self, kind: Kind, body: bytes, receiver: Receiver) -> None:
        self._kind, self._receiver = kind, receiver
        if kind == "step" and len(body) <= _MAX_REQUEST_BYTES:
            self._pack.add_request(self._number, body)
        else:
            self._write(kind, body)

    def _write(self, kind: Kind, body: bytes) -> None:
        if len(body) > _MAX_REQUEST_BYTES:
            asyncio.get_running_loop().call_soon(self._fail, request_too_big(len(body)))
        else:
            deal = self.deal and self.deal.number
            self._pack.add_request(
                self._number, (kind, body, self.is_first_reset, deal, self.start)
            )

    def receive(self, raw: bytes) -> None:
        if len(raw) > self._settings.max_reply_bytes:
            self._fail(reply_too_big(self._settings.max_reply_bytes))
        else:
            self._receive(raw)

    def lose(self, error: LinkLost) -> None:
        self._fail(error)

    def _disconnect(self) -> None:
        self._pack.remove(self._number)


class _Batches(Dialect):
    """The format of a pack's own socket. The host's errors are the standard text frames."""

    def frame(self, kind: Kind, body: bytes) -> bytes:
        return marshal.dumps({}) if kind == "state" else body

    def parse(self, kind: Kind, raw: bytes) -> Reply:
        if not raw.startswith(b"{"):
            return dict(zip(("replies", "starts"), marshal.loads(raw), strict=True))
        details: dict[str, Any] = decode(raw).get("data", {})
        return details if details.get(hosting.BLAMED) else super().parse(kind, raw)


class _Pack:
    """Sends the requests that its sessions have made since its last batch, one batch at a time."""

    def __init__(self, socket: HostSocket, sockets: HostConnector, retry: Backoff | None) -> None:
        self.members: dict[int, PackedLink] = {}
        self.is_over = False
        self.socket, self._sockets, self._retry = socket, sockets, retry
        self._waiting: dict[int, Any] = {}
        self._sent: dict[int, Any] = {}
        self._message = b""
        self._is_busy = False

    def add_request(self, number: int, request: Any) -> None:
        self._waiting[number] = request
        if not self._is_busy:
            self._is_busy = True
            asyncio.get_running_loop().call_soon(self._send_batch)

    def remove(self, number: int) -> None:
        del self.members[number]
        self.add_request(number, None)

    def _send_batch(self) -> None:
        if self.is_over or not self._waiting:
            self._is_busy = False
            return
        self._sent, self._waiting = self._waiting, {}
        # After a full batch there may be many large requests, which must not all be copied again.
        if len(self._message) <= MAX_BATCH_BYTES:
            self._message = marshal.dumps(self._sent)
        if len(self._message) > MAX_BATCH_BYTES:
            self._put_back(sum(1 for _ in _within_limit(self._sent)))
            self._message = marshal.dumps(self._sent)
        if self.socket.error:
            self._on_reply(self.socket.error, b"")
        else:
            self.socket.send("step", self._message, self._on_reply)

    def _put_back(self, keep: int) -> None:
        """Return all but the first requests of the batch to the front of the queue."""
        items = iter(self._sent.items())
        self._sent = dict(itertools.islice(items, keep))
        self._waiting = dict(items) | self._waiting  # a session may have been closed since

    def _on_reply(self, outcome: Answer, raw: bytes) -> None:
        if isinstance(outcome, LinkLost) and not self.is_over:
            self._sockets.tasks.spawn(self._resend(outcome))
        else:
            self._settle(outcome, raw)

    async def _resend(self, failed: LinkLost) -> None:
        """Send the batch on the socket that replaces a dropped one, if the host kept the pack."""

        async def attempt() -> tuple[Answer, bytes]:
            if not isinstance(socket := await self._sockets.reattach(self.socket), HostSocket):
                return failed, b""
            self.socket = socket
            outcome, raw = await socket.exchange("step", self._message)
            if isinstance(outcome, LinkLost):
                raise outcome
            return outcome, raw

        try:
            retry = self._retry or Backoff(0, 0, attempts=1)
            answer = await retry.retry(attempt, when=lambda error: isinstance(error, LinkLost))
        except LinkLost as error:
            answer = error, b""
        self._settle(*answer)

    def _settle(self, outcome: Answer, raw: bytes) -> None:
        if not isinstance(outcome, dict):
            why = f"the process that it shared was lost ({getattr(outcome, 'message', '')})"
            return self._end(why, None)
        members = self.members
        if hosting.BLAMED in outcome:
            if (blamed := members.get(outcome[hosting.BLAMED])) and blamed.busy:
                blamed.receive(raw)
            return self._end("another session ended the process that it shared", _RESTARTING)
        replies, sent = outcome["replies"], self._sent
        if is_partial := len(replies) < len(sent):
            self._put_back(len(replies))
            self._send_batch()  # now, so that the host works while these replies are read
        for number, start in outcome["starts"].items():
            if member := members.get(number):
                member.start = start
        for number, reply in zip(sent, replies, strict=False):
            if member := members.get(number):
                member.receive(reply)
        if not is_partial:  # later, so that those who were just answered can join the batch
            asyncio.get_running_loop().call_soon(self._send_batch)

    def _end(self, why: str, close_code: int | None) -> None:
        if not self.is_over:
            self._sockets.tasks.spawn(self._sockets.close(self.socket))
        self.is_over = True
        for member in list(self.members.values()):
            member.lose(LinkLost(why, close_code=close_code))


def _within_limit(requests: dict[int, Any]) -> Iterator[int]:
    size = 0
    for number, request in requests.items():
        yield number
        if (size := size + len(marshal.dumps(request))) > MAX_BATCH_BYTES:
            return


class _PackSockets(HostConnector):
    def __init__(self, *arguments: Any, form: str, reuse: bool) -> None:
        super().__init__(*arguments, reuse=reuse)
        self._handshake_headers[hosting.PACK] = form

    def _new_link(self, headers: dict[str, str]) -> WebSocketLink:
        if not secrets.compare_digest(headers.get(hosting.PACK, "").encode(), PROOF.encode()):
            raise ConnectFailed("another server has the host's port", endpoint=self.endpoint.url)
        link = super()._new_link(headers)
        link.use_binary_frames()
        return link


class PackConnector(Connector):
    """Opens each session in the emptiest of up to `most` packs, whose messages have this `form`.

    `retry` and `reuse` are as for `HostConnector`.
    """

    def __init__(
        self,
        endpoint: Endpoint,
        settings: LinkSettings,
        retry: Backoff | None,
        *,
        form: str,
        most: int,
        reuse: bool,
    ) -> None:
        super().__init__(endpoint, settings)
        for_packs = replace(settings, dialect=_Batches(), max_reply_bytes=2**40)
        self._sockets = _PackSockets(endpoint, for_packs, retry, form=form, reuse=reuse)
        self._retry, self._most = retry, most
        self._packs: list[_Pack] = []
        self._adding: asyncio.Task[RolloutError | None] | None = None
        self._numbers = itertools.count(1)

    async def open(self) -> Link:
        while (pack := self._pack_with_room()) is None:
            if self._adding is None or self._adding.done():  # all who wait share one try
                self._adding = self.tasks.spawn(self._add_pack())
            await asyncio.wait([adding := self._adding])
            if error := adding.result():
                raise error
        number = next(self._numbers)
        link = pack.members[number] = PackedLink(pack, number, self)
        link.disk, link.reuses = pack.socket.disk, pack.socket.reuses
        return link

    async def prove(self, link: Link) -> None:
        """Do nothing, since a pack that is open has room for any number of sessions."""

    async def aclose(self) -> None:
        try:
            for pack in self._packs:
                pack.is_over = True
            await super().aclose()
            await run_concurrently(self._sockets.close(pack.socket) for pack in self._packs)
        finally:
            await self._sockets.aclose()

    def _pack_with_room(self) -> _Pack | None:
        self._packs = [each for each in self._packs if not each.is_over]
        pack = min(self._packs, key=lambda each: len(each.members), default=None)
        return None if pack and pack.members and len(self._packs) < self._most else pack

    async def _add_pack(self) -> RolloutError | None:
        try:
            socket = await self._sockets.open_proven()
        except RolloutError as error:
            return error
        assert isinstance(socket, HostSocket)
        self._packs.append(_Pack(socket, self._sockets, self._retry))
        return None
