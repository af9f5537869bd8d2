"""Saves a feeder's state as plain JSON, and loads it again."""

from typing import Annotated, Any

from pydantic import BaseModel, Field, FiniteFloat, NonNegativeInt, ValidationError

from rollout_transports.errors import UsageError, describe

from .mixer import Mixer
from .source import Pending
from .task_stream import StreamState
from .window import Window


class _EnvState(StreamState):
    weight: FiniteFloat
    first_weight: FiniteFloat
    """The weight that the env had when its mix was made."""
    credit: FiniteFloat


class _WindowState(BaseModel):
    extra: Annotated[FiniteFloat, Field(ge=0)]
    recent: Annotated[list[tuple[FiniteFloat, int]], Field(min_length=1)]


class State(BaseModel, strict=True):
    """The form of a feeder's `state_dict`."""

    version: int
    put_back: NonNegativeInt
    recorded: NonNegativeInt | None
    """How many groups the feeder's record held."""
    envs: dict[str, _EnvState]
    """Each env by its name in the mix. Without a mix, the name is empty."""
    window: _WindowState | None = None
    """Saved if there are long groups, since they all start again first and would seem ordinary."""
    spent: FiniteFloat = 0.0
    """The dollars that count towards `max_cost`. It is left out if there are none."""


def save(
    mixer: Mixer, window: Window, version: int, put_back: int, recorded: int | None
) -> dict[str, Any]:
    """Return the state, in which the groups that were drawn and not yet taken are owed."""
    owed = [*window.live(), *mixer.requeued]
    envs = {
        each.name: {
            **each.tasks.state(pending.drawn for pending in owed if pending.source is each),
            "weight": mixer.weights[each.name],
            "first_weight": mixer.first_weights[each.name],
            "credit": each.credit,
        }
        for each in mixer.sources
    }
    recorded = recorded if mixer.record.directory else None
    state: dict[str, Any] = {
        "version": int(version),
        "put_back": put_back,
        "recorded": recorded,
        "envs": envs,
    }
    if window.count_long_groups():
        recent = [[seconds, int(versions)] for seconds, versions in window.durations.recent]
        state["window"] = {"extra": window.extra, "recent": recent}
    if mixer.spending.spent:
        state["spent"] = mixer.spending.spent
    return state


def load(mixer: Mixer, window: Window, given: Any) -> State:
    """Bring both to a saved state. An env that is new to the mix starts at its first task."""
    try:
        state = State.model_validate(given)
    except ValidationError as error:
        raise UsageError(
            f"that is not a feeder's state ({describe(error)}); give what state_dict returned"
        ) from None
    if gone := state.envs.keys() - mixer.weights.keys():
        was = f"a mix with the env {min(gone)}" if min(gone) else "one pool, with no mix"
        raise UsageError(
            f"the state is of {was}; give this feeder the same. To retire an env, give it weight 0"
        )
    if mixer.mix:
        given = mixer.first_weights  # a weight that the user has edited since the save stands
        same = {name: e.weight for name, e in state.envs.items() if e.first_weight == given[name]}
        mixer.mix.set_weights(same)
    mixer.spending.spent = max(mixer.spending.spent, state.spent)
    owed = []
    for source in mixer.sources:
        if env := state.envs.get(source.name):
            source.credit, tasks = env.credit, source.tasks.skip_to(env)
            owed += [((at + 0.5) / len(tasks), Pending(source, e)) for at, e in enumerate(tasks)]
    owed.sort(key=lambda each: each[0])  # so that the envs take turns
    mixer.requeued.extend(pending for _, pending in owed)
    if state.window:
        window.restore(state.window.extra, state.window.recent)
    return state
