"""The adapter for the benchmark env, which exists for load tests."""

from pydantic import Field

from .adapter import Adapter, ClosedModel, EnvState, OpenModel


class BenchmarkAction(ClosedModel):
    """Asks the env to wait this long before it replies."""

    wait_seconds: float = Field(default=0.0, ge=0, allow_inf_nan=False)


class BenchmarkObservation(OpenModel):
    """Reports the wait, and in `pid`, `session_hash` and `host_url` where the session runs."""

    waited_seconds: float = 0.0
    pid: int | None = None
    session_hash: str | None = None
    host_url: str | None = None
    timestamp: float | str | None = None
    step_count: int | None = None


class BenchmarkAdapter(Adapter):
    """Adapts the benchmark env, which waits as it is told, gives no reward and never ends."""

    action_model = BenchmarkAction
    observation_model = BenchmarkObservation
    state_model = EnvState
    volatile = frozenset({"pid", "session_hash", "host_url", "timestamp"})
    default_action = BenchmarkAction().model_dump()
