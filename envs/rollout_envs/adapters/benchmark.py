"""The env for load tests: it waits as long as it is told, gives no reward and never ends."""

from pydantic import Field

from .adapter import Adapter
from .typed import ClosedModel, EnvState, OpenModel


class BenchmarkAction(ClosedModel):
    """Wait this long before replying."""

    wait_seconds: float = Field(default=0.0, ge=0, allow_inf_nan=False)


class BenchmarkObservation(OpenModel):
    """`pid`, `session_hash` and `host_url` show how sessions are spread over workers and hosts."""

    waited_seconds: float = 0.0
    pid: int | None = None
    session_hash: str | None = None
    host_url: str | None = None
    timestamp: float | str | None = None
    step_count: int | None = None


class BenchmarkAdapter(Adapter):
    """For the benchmark env, which waits as it is told, gives no reward and never ends."""

    action_model = BenchmarkAction
    observation_model = BenchmarkObservation
    state_model = EnvState
    volatile = frozenset({"pid", "session_hash", "host_url", "timestamp"})
    default_action = BenchmarkAction().model_dump()
