"""The generic adapter, which every other adapter subclasses, and the bases of their models."""

import copy
import json
from collections.abc import Collection, Mapping
from typing import Any

from pydantic import BaseModel, ValidationError
from pydantic_core import to_jsonable_python

from rollout_transports.dialects import Dialect
from rollout_transports.errors import InvalidAction, UsageError
from rollout_transports.json_values import lenient_fallback
from rollout_transports.messages import StepResult
from rollout_transports.wire.shape import Wire

from .model_text import json_object
from .schemas import members_of


class Adapter:
    """Translates between your program and one env's payloads. It does no I/O.

    This class passes dicts through. A subclass sets the attributes and overrides the methods that
    it needs.

    Args:
        volatile: Paths to add to the class's `volatile`.
        replayable: Overrides the class's `replayable`.
    """

    action_model: type[BaseModel] | None = None
    observation_model: type[BaseModel] | None = None
    state_model: type[BaseModel] | None = None
    """Pydantic models that validate actions, observations and states. `None` leaves them dicts."""

    volatile: Collection[str] = frozenset()
    """Dotted paths in the observation that may differ in a faithful replay, such as clocks."""
    replayable: bool = True
    """Whether a lost episode may be rebuilt by sending its reset and its actions again."""
    wire: Wire | None = None
    """The routes and message shapes of a server that was not built with OpenEnv."""
    dialect: str | Dialect = "standard"
    """A `Dialect` of your own, for a protocol that a `Wire` cannot describe."""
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
        """Return the JSON object to send for a reset with these `arguments`."""
        return dict(arguments)

    def action_payload(self, action: Any) -> dict[str, Any]:
        """Return the JSON object to send for `action`. Any error becomes `InvalidAction`."""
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
        """Return what the caller gets for a reply. `result.observation` arrives as a dict."""
        if self.observation_model is not None:
            result.observation = self.observation_model.model_validate(result.observation)
        return result

    def state(self, payload: dict[str, Any]) -> Any:
        """Return what the caller gets for the server's state."""
        return payload if self.state_model is None else self.state_model.model_validate(payload)

    def fault(self, observation: Any) -> str | None:
        """Return a reason if the observation reports broken infrastructure, to lose the episode."""
        return None

    def render(self, observation: Any) -> str:
        """Return the observation as text for a model, without `metadata` unless that is all."""
        return json.dumps(without_metadata(to_jsonable_python(observation)), ensure_ascii=False)

    def parse(self, text: str) -> Any:
        """Return the action in a model's text. Raises `InvalidAction` if there is none."""
        return typed_action(self, json_object(text))

    def instructions(self, schema: Mapping[str, Any] | None = None) -> str:
        """Return how a model should write an action. `schema` is the server's `/schema`."""
        if not (action := action_schema(self, schema)):
            return "Reply with one JSON object: your action."
        return f"Reply with one JSON object, your action, in this schema:\n{json.dumps(action)}"

    def to_array(self, observation: Any) -> Any:
        """Return the observation as a member of `observation_space`."""
        return observation

    def from_array(self, action: Any) -> Any:
        """Return the action that a member of `action_space` stands for."""
        return action

    def action_mask(self, observation: Any) -> Any:
        """Return, for a vector env, a true value for each legal action, or `None` if unknown."""
        return None

    def was_truncated(self, result: StepResult) -> bool:
        """Return, for a vector env, whether this final step hit a limit and not a true end."""
        return False

    def __repr__(self) -> str:
        return (
            f"{type(self).__name__}(volatile={sorted(self.volatile)}, replayable={self.replayable})"
        )


def typed_action(adapter: Adapter, fields: dict[str, Any]) -> Any:
    """Return the fields as the adapter's action model. Raises `InvalidAction` if they don't fit."""
    model = adapter.action_model
    try:
        return fields if model is None else model.model_validate(fields)
    except ValidationError as error:
        first = error.errors()[0]
        where = ".".join(map(str, first["loc"]))[:200]
        raise InvalidAction(f"the action does not fit the env ({where}: {first['msg']})") from None


def action_schema(adapter: Adapter, served: Mapping[str, Any] | None) -> dict[str, Any]:
    """Return the action's JSON schema: the adapter's own, or else the one the server `served`."""
    model = adapter.action_model
    ours = model.model_json_schema() if model and model.model_fields else None
    given = ours or (served or {}).get("action")
    action = copy.deepcopy(dict(given)) if isinstance(given, Mapping) else {}
    for each in members_of(action):
        # Every stock action has a metadata field, which is no part of what it does.
        each["properties"].pop("metadata", None)
    return action


def sets_replayable(adapter: Adapter) -> bool:
    """Return whether the adapter or its class sets `replayable`, and does not just inherit it."""
    owners = [adapter, *(kind for kind in type(adapter).__mro__ if kind is not Adapter)]
    return any("replayable" in vars(each) for each in owners)


def without_metadata(fields: Any) -> Any:
    """Return the fields without `metadata`, where envs keep solutions, unless it is the only one.

    openenv's bare `Observation` has no other field, so an env that uses it puts its prompt there.
    """
    if not isinstance(fields, dict):
        return fields
    is_bare = fields.get("metadata") and fields.keys() <= {"metadata", "done", "reward"}
    return {name: each for name, each in fields.items() if is_bare or name != "metadata"}


def fields_of(observation: Any) -> Any:
    """Return an observation as JSON, without the `done` and `reward` that clients copy into it."""
    fields = to_jsonable_python(observation, fallback=lenient_fallback)
    if isinstance(fields, dict):
        return {name: fields[name] for name in fields if name not in ("done", "reward")}
    return fields


class OpenModel(BaseModel, extra="allow", defer_build=True):
    """Keeps the fields that it does not declare, as attributes and in dumps."""


def _without_our_docstring(schema: dict[str, Any], model: type) -> None:
    """Keep docstrings out of schemas, so that editing one does not change any prompt."""
    if model.__module__.startswith("rollout_envs."):
        schema.pop("description", None)


class ClosedModel(
    BaseModel, extra="forbid", defer_build=True, json_schema_extra=_without_our_docstring
):
    """Refuses the fields that it does not declare, as a stock server does in an action."""


class EnvState(OpenModel):
    """The state that every stock server reports, with any other fields as attributes."""

    episode_id: str | None = None
    step_count: int = 0
