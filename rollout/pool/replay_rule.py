"""Whether an episode may be replayed. It is asked only after a cut, so a step pays nothing."""

import json
from collections.abc import Iterable

from rollout_envs.tools import is_tool_call
from rollout_transports.errors import how_to_set
from rollout_transports.messages import Kind

from .env_settings import EnvSettings


def why_not_replay(
    settings: EnvSettings, requests: Iterable[tuple[Kind, bytes]], *, is_twin: bool = False
) -> str | None:
    """`requests` are all that a replay would send, with the one that is waiting."""
    if is_twin and not settings.seeded:
        return "a replay could not be shown to have the hidden state that its twins have"
    if not settings.replay:
        return "replay is off for this env; reset to start again"
    if settings.seeded:
        return None
    if any(kind == "step" and is_tool_call(json.loads(body)) for kind, body in requests):
        return (
            "a replay could call its tools twice; reset to start again, or if that does no "
            f"harm, set {how_to_set('resume', 'resume=')} to replay"
        )
    return None
