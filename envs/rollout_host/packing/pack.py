"""Answers the batches of a pack, whose format `rollout_transports.packs` describes."""

import marshal
from time import monotonic
from typing import Any

from rollout_transports import hosting
from rollout_transports.dialects import Dialect
from rollout_transports.errors import RolloutError
from rollout_transports.packs import MAX_BATCH_BYTES

from ..disks.base import DiskFull
from ..instance import CannotPack
from ..preparation import EnvProcess
from ..replies import report, require_valid
from ..request_loop import RequestLoop
from .members import JsonMember, Member, Shared
from .no_files import NoFiles

_MAX_BATCH_SECONDS = 0.1  # so that slow steps hold up no finished reply, and no ping


class Pack(RequestLoop):
    """Runs the requests of many sessions, one after another."""

    def __init__(self, process: EnvProcess) -> None:
        super().__init__(process)
        self._outlives_link = self._worker.is_kept
        self._members: dict[int, Member] = {}
        self._new_member: type[Member] = JsonMember
        self._files: NoFiles | None = None
        if self._worker.pack == hosting.ARRAYS:  # Gymnasium's own envs have their files in common
            from .gym_member import GymMember  # which needs NumPy

            self._new_member = GymMember
        else:
            self._files = NoFiles(self._imported.disk)
        self._shared = Shared(process)
        process.record_memory()

    def _answer(self, request: bytes) -> bytes | None:
        if request == Dialect.goodbye:
            return None
        slot, activity = self._worker.slot, self._activity
        running, members = self._process.status.packed_session, self._members
        replies: list[bytes] = []
        starts: dict[int, bytes] = {}
        size, deadline = 0, monotonic() + _MAX_BATCH_SECONDS
        for number, asked in marshal.loads(request).items():
            running[slot] = number
            activity[slot] += 2  # which gives each request the whole step timeout
            try:
                if type(asked) is bytes and (member := members.get(number)):
                    reply = member.step(asked)
                else:
                    reply = self._answer_other(number, asked, starts)
            except Exception as error:
                reply = report(error)
            replies.append(reply)
            if (size := size + len(reply)) > MAX_BATCH_BYTES or monotonic() > deadline:
                break
        running[slot] = 0
        try:
            self._require_separate()
        except RolloutError as error:  # its cause is common to all, so any reply may be wrong
            replies = [report(error)] * len(replies)
        return marshal.dumps((replies, starts))

    def _require_separate(self) -> None:
        if self._files:
            self._files.check()
            self._shared.variables.check()
        try:
            require_valid(self._imported.disk, b"")
        except DiskFull:  # which would be a penalty for sessions that wrote nothing
            raise CannotPack("its sessions' logs and caches together fill the disk") from None

    def _answer_other(self, number: int, asked: Any, starts: dict[int, bytes]) -> bytes:
        """Answer anything but a step of a session that is known."""
        if asked is None:
            if member := self._members.pop(number, None):
                member.close()
            return b""
        if (member := self._members.get(number)) is None:
            member = self._members[number] = self._new_member(self._shared)
        if type(asked) is bytes:
            return member.step(asked)
        kind, body, is_first_reset, number_in_series, start = asked
        if kind != "reset":
            return member.answer(kind, body)
        reply, starts[number] = member.reset(body, is_first_reset, number_in_series, start)
        self._choose_how_to_wait()
        return reply

    def _close(self) -> None:
        for member in self._members.values():
            member.close()
        assert self._process.env is not None
        self._process.env.close()
