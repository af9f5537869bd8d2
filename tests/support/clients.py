"""OpenEnv clients. Import this inside a test: at the top, every worker would load openenv."""

from dataclasses import dataclass
from typing import Any

from openenv.core.client_types import StepResult
from openenv.core.env_client import EnvClient
from openenv.core.env_server import Action, Observation, State
from openenv.core.env_server.mcp_types import CallToolAction
from openenv.core.generic_client import GenericEnvClient as GenericEnvClient
from openenv.core.mcp_client import MCPToolClient as MCPToolClient


class Move(Action):
    amount: int


class Seen(Observation):
    digest: str


class HistoryClient(EnvClient[Move, Seen, State]):
    """Its names are not those on the wire, so only its own methods can translate."""

    def __init__(self, base_url, **options):
        super().__init__(base_url, **options)
        self.key = "add"

    def _step_payload(self, action):
        return {self.key: action.amount}

    def _parse_result(self, payload):
        verdict = {"reward": payload["reward"], "done": payload["done"]}
        return StepResult(Seen(digest=payload["observation"]["chain"], **verdict), **verdict)

    def _parse_state(self, payload):
        return State(**payload)


@dataclass
class OldMove:
    amount: int


class DataclassClient(HistoryClient):
    def _step_payload(self, action: OldMove):
        assert type(action) is OldMove
        return {"add": action.amount}


class Fussy(HistoryClient):
    def __init__(self, base_url, key):
        super().__init__(base_url)


fussy = Fussy("http://127.0.0.1", "key")


class Reply(Observation):
    tool_name: str | None = None
    result: Any = None
    error: Any = None
    brief: str | None = None


class ToolClient(EnvClient[CallToolAction, Reply, State]):
    """The published client of an MCP env that does not build on openenv's MCP client."""

    def _step_payload(self, action):
        assert isinstance(action, CallToolAction)
        return action.model_dump()

    def _parse_result(self, payload):
        verdict = {"reward": payload["reward"], "done": payload["done"]}
        return StepResult(Reply(**payload["observation"], **verdict), **verdict)

    def _parse_state(self, payload):
        return State(**payload)
