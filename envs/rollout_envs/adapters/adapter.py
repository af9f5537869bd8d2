"""The generic adapter, and the base of the typed ones."""

import copy
import json
from collections.abc import Collection, Mapping
from typing import Any

from pydantic import BaseModel, ValidationError
from pydantic_core import to_jsonable_python

from rollout_transports.dialects import Dialect
from rollout_transports.errors import InvalidAction, UsageError
from rollout_transports.messages import StepResult
from rollout_transports.wire.shape import Wire

from .model_text import json_object
from .schemas import members_of


class Adapter:
    """Translates between your program and one env's payloads. It does no I/O.

    On its own it passes dicts through. A subclass sets the attributes and overrides the methods
    that it needs. The arguments add to the class's `volatile`, and override its `replayable`.
    """

    action_model: type[BaseModel] | None = None
    observation_model: type[BaseModel] | None = None
    state_model: type[BaseModel] | None = None

    volatile: Collection[str] = frozenset()
    """Dotted paths in the observation that may differ in a faithful replay, such as clocks."""
    replayable: bool = True
    wire: Wire | None = None
    """The shape of a server written by hand."""
    dialect: str | Dialect = "standard"
    """A `Dialect` of your own, for what a `Wire` cannot say."""
    step_timeout: float | None = None
    """Seconds that a reply may take, used unless `Timeouts.step` is given."""
    modal_auth: bool = False
    """Whether to send Modal's credentials when the environment has them."""
    default_action: Any = None
    """A harmless action, for when no policy is given."""
    score: Any = None
    """How the env's author scores an episode, as `score=` takes it. By default, the sum."""
    observation_space: Any = None
    action_space: Any = None
    """Gymnasium spaces, for vector envs."""

    def __init__(self, *, volatile: Collection[str] = (), replayable: bool | None = None) -> None:
        for paths in (self.volatile, volatile):
            if isinstance(paths, str):
                raise UsageError(f"volatile is a set of field paths; write {{{paths!r}}}")
        self.volatile = frozenset({*self.volatile, *volatile})
        if replayable is not None:
            self.replayable = replayable

    def reset_payload(self, arguments: Mapping[str, Any]) -> dict[str, Any]:
        """The JSON object to send for a reset with these `arguments`."""
        return dict(arguments)

    def action_payload(self, action: Any) -> dict[str, Any]:
        """The JSON object to send for an `action`. What it raises becomes `InvalidAction`."""
        if self.action_model is not None and not isinstance(action, self.action_model):
            # Another package's model for the same env brings only what its user set.
            fields = (
                action.model_dump(exclude_unset=True) if isinstance(action, BaseModel) else action
            )
            action = self.action_model.model_validate(fields)
        if type(action) is dict:
            return action
        if isinstance(action, BaseModel):
            return action.model_dump(mode="json")
        if isinstance(action, Mapping):
            return dict(action)
        raise TypeError(f"an action is a dict or a pydantic model, not {type(action).__name__}")

    def result(self, result: StepResult) -> StepResult:
        """What the caller gets for a reply, whose observation is still a dict."""
        if self.observation_model is not None:
            result.observation = self.observation_model.model_validate(result.observation)
        return result

    def state(self, payload: dict[str, Any]) -> Any:
        """What the caller gets for the server's state."""
        return payload if self.state_model is None else self.state_model.model_validate(payload)

    def fault(self, observation: Any) -> str | None:
        """A reason if the observation reports broken infrastructure. The episode is then lost."""
        return None

    def render(self, observation: Any) -> str:
        """The observation as text for a model. It has `metadata` only if that is its one field."""
        return json.dumps(visible(to_jsonable_python(observation)), ensure_ascii=False)

    def parse(self, text: str) -> Any:
        """The action in a model's text. Raises `InvalidAction` if there is none."""
        return self._typed(json_object(text))

    def instructions(self, schema: Mapping[str, Any] | None = None) -> str:
        """Tells a model how to write an action. `schema` is what the server's `/schema` gave."""
        if not (action := action_schema(self, schema)):
            return "Reply with one JSON object: your action."
        return f"Reply with one JSON object, your action, in this schema:\n{json.dumps(action)}"

    def to_array(self, observation: Any) -> Any:
        """The observation as a member of `observation_space`."""
        return observation

    def from_array(self, action: Any) -> Any:
        """The action that a member of `action_space` stands for."""
        return action

    def action_mask(self, observation: Any) -> Any:
        """For a vector env: true for each action that is legal now. `None` if it cannot say."""
        return None

    def was_truncated(self, result: StepResult) -> bool:
        """For a vector env: whether this last step hit a limit, and reached no real end."""
        return False

    def _typed(self, fields: dict[str, Any]) -> Any:
        try:
            return fields if self.action_model is None else self.action_model.model_validate(fields)
        except ValidationError as error:
            first = error.errors()[0]
            where = ".".join(map(str, first["loc"]))[:200]
            raise InvalidAction(
                f"the action does not fit the env ({where}: {first['msg']})"
            ) from None

    def __repr__(self) -> str:
        return (
            f"{type(self).__name__}(volatile={sorted(self.volatile)}, replayable={self.replayable})"
        )


def typed_action(adapter: Adapter, fields: dict[str, Any]) -> Any:
    """The action with these fields. Raises `InvalidAction` if they do not fit its model."""
    return adapter._typed(fields)


def action_schema(adapter: Adapter, served: Mapping[str, Any] | None) -> dict[str, Any]:
    """The action's JSON schema: the adapter's own, or else the one in the server's `/schema`."""
    model = adapter.action_model
    ours = model.model_json_schema() if model and model.model_fields else None
    given = ours or (served or {}).get("action")
    action = copy.deepcopy(dict(given)) if isinstance(given, Mapping) else {}
    for each in members_of(action):
        # Every stock action has a metadata field, which is no part of what it does.
        each["properties"].pop("metadata", None)
    return action


def says_whether_to_replay(adapter: Adapter) -> bool:
    """Whether `replayable` was set for it, and is not just the default."""
    told = [adapter, *(kind for kind in type(adapter).__mro__ if kind is not Adapter)]
    return any("replayable" in vars(each) for each in told)


def visible(fields: Any) -> Any:
    """Without the `metadata`, where envs keep solutions, unless there is no other field.

    openenv's bare `Observation` has no other, so an env that uses it puts its prompt there.
    """
    if not isinstance(fields, dict):
        return fields
    is_bare = fields.get("metadata") and fields.keys() <= {"metadata", "done", "reward"}
    return {name: each for name, each in fields.items() if is_bare or name != "metadata"}


def fields_of(observation: Any) -> Any:
    """A client's observation as JSON, less what clients copy into it from the envelope."""
    fields = to_jsonable_python(observation, fallback=_plain)
    if isinstance(fields, dict):
        return {name: fields[name] for name in fields if name not in ("done", "reward")}
    return fields


def _plain(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else getattr(value, "__dict__", str(value))
