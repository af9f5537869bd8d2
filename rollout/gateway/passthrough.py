"""Makes the gateway's pool pass actions and replies through unchanged."""

from dataclasses import replace
from typing import Any

from rollout_envs.adapters.adapter import Adapter, sets_replayable
from rollout_envs.frames import Frame, result_frame
from rollout_transports.dialects import Dialect
from rollout_transports.messages import Kind, Reply, StepResult, decode

from ..pool.env_settings import EnvSettings


def passthrough_settings(given: EnvSettings) -> EnvSettings:
    """Return settings under which a pool converts nothing, and reuses no env between clients."""
    adapter = _UntypedAdapter(given.adapter, keep_frames=type(given.links.dialect) is Dialect)
    return replace(given, adapter=adapter, options=given.options.replace(reuse=False))


def frame_of(result: StepResult) -> Frame | bytes:
    """Return the env's own frame if it is a standard one, or else build one from the result."""
    seen = result.observation
    return seen.frame if isinstance(seen, _ObservationWithFrame) else result_frame(result)


class _ObservationWithFrame(dict[str, Any]):
    """An observation that carries the bytes of its frame through the pool."""

    frame: bytes


class _FrameKeepingDialect(Dialect):
    is_standard = True

    def for_http(self) -> Dialect:
        return self._http_bodies

    def parse(self, kind: Kind, raw: bytes) -> Reply:
        reply = super().parse(kind, raw)
        if isinstance(reply, StepResult) and _is_standard(decode(raw)):
            reply.observation = _ObservationWithFrame(reply.observation)
            reply.observation.frame = raw
        return reply


def _is_standard(frame: Frame) -> bool:
    match frame:
        case {"type": "observation", "data": {"observation": dict(), "done": bool()} as data}:
            return not isinstance(data.get("reward"), dict)
    return False


class _UntypedAdapter(Adapter):
    """Keeps what an adapter knows about its server, but leaves actions and replies as dicts."""

    def __init__(self, typed: Adapter, *, keep_frames: bool) -> None:
        replayable = typed.replayable if sets_replayable(typed) else None
        super().__init__(volatile=typed.volatile, replayable=replayable)
        self.dialect = _FrameKeepingDialect() if keep_frames else typed.dialect
        self.wire = typed.wire
        self.step_timeout = typed.step_timeout
        self.modal_auth = typed.modal_auth
        self._typed_adapter = typed

    def fault(self, observation: Any) -> str | None:
        typed = self._typed_adapter
        if type(typed).fault is Adapter.fault:
            return None
        return typed.fault(typed.result(StepResult(dict(observation))).observation)
