"""An agent's request to its model, and what each API must do to read and answer one."""

from dataclasses import dataclass, field
from typing import Any, Protocol

from ...episodes.episode import Turn


@dataclass(slots=True)
class ModelCall:
    """One request of an agent, in the form of Chat Completions whichever API it was sent to."""

    messages: list[dict[str, Any]]
    tools: list[dict[str, Any]] = field(default_factory=list)
    max_tokens: int | None = None
    fields: dict[str, Any] = field(default_factory=dict)
    """The request's other fields, such as `temperature`, `stop` and `tool_choice`."""
    stream: bool = False
    choices: int = 1
    """How many replies are asked for. Each is a turn of its own."""
    body: dict[str, Any] = field(default_factory=dict)
    """The request as the agent sent it."""


class CallFailed(Exception):
    """A call that the agent gets an HTTP error for. `code` is the error's code at OpenAI."""

    def __init__(self, message: str, status: int = 400, code: str | None = None) -> None:
        super().__init__(message)
        self.status, self.code = status, code


class Api(Protocol):
    """The server's side of one API, for one episode."""

    def read(self, body: Any) -> ModelCall:
        """Return the call in a request's JSON. Raises `CallFailed` if it is not a valid one."""

    def reply(self, call: ModelCall, turns: list[Turn], model: str) -> bytes:
        """Return the reply's body: JSON, or server-sent events if the call is streamed."""

    def error(self, failure: CallFailed) -> bytes:
        """Return the body of an error, as this API's clients expect it."""
