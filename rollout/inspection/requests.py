"""Tests whether actions and reset arguments reach the env, and which request shape delivers them.

A server that is sent a body of the wrong shape often plays its defaults, and reports no error.
"""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from rollout_transports.errors import EnvError, LinkLost, RolloutError
from rollout_transports.messages import StepResult
from rollout_transports.wire.routes import Routes, is_task_field
from rollout_transports.wire.shape import Wire, as_wire, wire_hint

from .findings import CheckReport
from .probe import Probe, Trace
from .variation import StepField, find_volatile, mismatches, paths_of, varying

_REPEATS = 3
_MAX_ALTERNATIVES = 3
_MAX_ARGUMENTS = 8
_UNLIKELY_VALUE = "rollout-check"
_HTTP_ACTIONS = [{"action": "wrapped"}, {"action": "bare"}, {"action": "query"}]
_WS_ACTIONS = [
    {"action": "wrapped"},
    {"action": "bare"},
    {"action": "wrapped", "action_key": "action"},
    {"action": "wrapped", "action_key": "data.action"},
]


class _Episode(NamedTuple):
    task: Mapping[str, Any]
    script: Sequence[bytes]


@dataclass(frozen=True)
class _Effect:
    """What a change to an episode's actions or arguments did to its replies."""

    playable: bool = False
    """Whether the unchanged episode could be played."""
    on_rewards: bool = False
    differences: int = 0
    """How many fields of the replies changed every time."""
    is_conclusive: bool = False
    """Whether no random field could have hidden an effect."""
    by_argument: dict[str, "_Effect"] = field(default_factory=dict)
    """The effect of each argument, if several were changed in turn."""

    @property
    def strength(self) -> tuple[bool, int]:
        return self.on_rewards, self.differences

    @property
    def verdict(self) -> bool | None:
        return True if self.differences else False if self.is_conclusive else None


@dataclass
class RequestExperiments:
    """Changes the requests of one episode, and writes what that shows into the report.

    The probe has already played the script once. The arguments are the names of the reset
    arguments that the user gave. `wire` starts as the one in use, and ends as the best.
    """

    _probe: Probe
    _routes: Routes
    _report: CheckReport
    _script: Sequence[bytes]
    _arguments: list[str]

    def __post_init__(self) -> None:
        probe, routes, env = self._probe, self._routes, self._probe.env
        self.wire = env.wire
        self._baseline = _Episode(probe.task, self._script)
        self._is_http = env.transport == "http"
        # If the server's protocol is known, no other shape could fit.
        self._is_known = env.own_copies or env.adapter.dialect != "standard" or routes.is_stock
        declared = routes.declares_action if self._is_http else not probe.saw_custom_frames
        self._action_declared = self._is_known or declared

    async def examine(self) -> None:
        await self._try_task_as_session()
        await self._try_actions()
        await self._try_arguments()

    async def _try_actions(self) -> None:
        report, declared = self._report, self._action_declared
        in_doubt = not declared or bool(self.wire.action and not self._is_known)
        alternatives = self._other_scripts(may_be_empty=in_doubt)
        if not alternatives:
            report.notes["actions_arrive"] = "give two different actions to find out"
            return
        shapes = (_HTTP_ACTIONS if self._is_http else _WS_ACTIONS) if in_doubt else []
        # A server that echoes the request answers any two differently, so all shapes are compared.
        best, wire = await self._best_wire(
            shapes,
            lambda probe: self._effect_of(probe, alternatives),
            try_all=self._is_http and not declared,
        )
        is_stated = declared or wire.action or wire.action_key
        if best.differences and wire == self.wire and not is_stated:  # a pool would refuse to guess
            wire = as_wire(wire, shapes[0])
        report.actions_arrive = best.verdict
        if best.differences:
            note = "different actions gave different replies"
            if wire != self.wire:
                shape = f"under {wire.action_key}" if wire.action_key else wire.action
                note = f"sent {shape}, {note}"
        elif best.is_conclusive:
            note = "different actions gave the same replies"
            if not declared:
                report.problem = (
                    f"the server seems to ignore its actions: {note}, in every shape. Give actions "
                    "that should differ, or state the shape with " + wire_hint("action_key", "KEY")
                )
        else:
            note = "no difference was seen, but random fields could hide one"
        if best.playable:
            report.notes["actions_arrive"] = note
        self.wire = wire

    async def _try_task_as_session(self) -> None:
        """Test whether the server keeps one env for each task, so that steps must name the task."""
        name = next(filter(is_task_field, self._arguments), None)
        undeclared = self._is_http and not self._action_declared
        if not (name and undeclared and self._baseline.script) or self.wire.session:
            return
        for shape in [{}] if self.wire.action else _HTTP_ACTIONS[:2]:
            without = as_wire(self.wire, shape)
            named = replace(without, session=name)
            with suppress(RolloutError):
                if await self._needs(named, without):
                    self.wire = replace(self.wire, session=name)
                    return

    async def _needs(self, wire: Wire, other: Wire) -> bool:
        """Return whether the episode plays steadily on `wire`, and differently on `other`."""
        async with self._probe.with_settings(wire=wire) as probe:
            runs = [await _play(probe, self._baseline) for _ in range(_REPEATS + 1)]
        if not all(isinstance(each, StepResult) for each in runs[0].replies):
            return False
        noise = paths_of(varying(runs, ()))
        try:
            async with self._probe.with_settings(wire=other) as probe:
                others = [await _play(probe, self._baseline) for _ in range(2)]
        except LinkLost:
            return True
        return all(mismatches(runs[0], each, noise) for each in others) and ("reward" not in noise)

    async def _try_arguments(self) -> None:
        """Test each reset argument. With none, the seed can still show the reset's shape."""
        given, is_http = self._arguments, self._is_http
        declared = self._is_known or (
            is_http and self._routes.declares_reset and not self.wire.reset
        )
        in_doubt = not declared and (is_http or self._probe.saw_custom_frames or bool(given))
        if not (given or in_doubt):
            return
        names = given[:_MAX_ARGUMENTS] or ["seed"]

        async def effect_of_arguments(probe: Probe) -> _Effect:
            each = {name: await self._effect_of(probe, self._other_tasks(name)) for name in names}
            playable = any(effect.playable for effect in each.values())
            arrived = sum(bool(effect.differences) for effect in each.values())
            return _Effect(playable, differences=arrived, by_argument=each)

        shapes = [{"reset": "body"}, {"reset": "query" if is_http else "bare"}] if in_doubt else []
        best, self.wire = await self._best_wire(
            shapes, effect_of_arguments, try_all=is_http and len(names) > 1
        )
        all_arrived = given and best.differences == len(names)
        if all_arrived and is_http and in_doubt and not self.wire.reset:
            self.wire = replace(self.wire, reset="body")
        if given and best.playable:
            self._report.arguments_arrive = {name: best.by_argument[name].verdict for name in names}
            self._report.notes["arguments_arrive"] = self._describe_arguments(best.by_argument)

    def _describe_arguments(self, effects: dict[str, _Effect]) -> str:
        if not (ignored := [name for name, effect in effects.items() if not effect.differences]):
            return f"changing {', '.join(effects)} changed the replies"
        takes = self._routes.reset.names() if not self._routes.is_stock else ()
        note = f"changing {', '.join(ignored)} showed no effect: it is ignored, or its default"
        return f"{note}; the server takes {', '.join(takes):.300}" if takes else note

    async def _best_wire(
        self,
        shapes: Sequence[Mapping[str, str]],
        measure: Callable[[Probe], Awaitable[_Effect]],
        *,
        try_all: bool,
    ) -> tuple[_Effect, Wire]:
        """Return the largest effect and its wire. The wire in use wins a tie."""
        best, chosen, tried = _Effect(), self.wire, set[object]()
        for wire in [self.wire, *(as_wire(self.wire, shape) for shape in shapes)]:
            async with self._probe.with_settings(wire=wire) as probe:
                if (signature := await self._request_signature(probe)) in tried:
                    continue
                effect = await measure(probe)
            if not tried or effect.strength > best.strength:
                best, chosen = effect, wire
            tried.add(signature)
            if best.differences and not try_all:
                break
        return best, chosen

    async def _request_signature(self, probe: Probe) -> object:
        """Return what identifies the requests of a probe, since two wires may send the same."""
        dialect = probe.connector.settings.dialect
        if not self._is_http:
            return dialect.frame("step", b'{"a":1}'), dialect.frame("reset", b'{"a":1}')
        routes = Routes(dialect.wire, await probe.connector.api())
        return routes.action, dialect.wire.action_key, dialect.wire.reset == "query"

    async def _effect_of(self, probe: Probe, alternatives: Sequence[_Episode]) -> _Effect:
        """Return the effect of the first alternative that changes a steady field every time."""
        baseline = self._baseline
        try:
            runs = [await _play(probe, baseline) for _ in range(_REPEATS)]
        except RolloutError:
            return _Effect()
        replies = runs[0].replies[1:] if baseline.script else runs[0].replies
        if not any(isinstance(each, StepResult) for each in replies):
            return _Effect()
        harmless = {*probe.env.adapter.volatile, *find_volatile(runs, baseline.script)}
        for alternative in alternatives:
            with suppress(RolloutError):  # a failure gives no reply to compare
                changed = set[StepField]()
                for _ in range(_REPEATS):
                    noise = set(paths_of(varying(runs, harmless)))
                    seen = mismatches(runs[0], await _play(probe, alternative), harmless)
                    changed = {each for each in seen & (changed or seen) if each[1] not in noise}
                    if not changed:
                        break
                    runs.append(await _play(probe, baseline))
                else:
                    return _Effect(True, "reward" in paths_of(changed), len(changed))
        return _Effect(True, is_conclusive=not varying(runs, harmless))

    def _other_scripts(self, *, may_be_empty: bool) -> list[_Episode]:
        """Return scripts of the other actions, and perhaps the empty action of a wrong shape."""
        task, script = self._baseline
        others = list(dict.fromkeys(script))[1 : 1 + _MAX_ALTERNATIVES]
        is_harmless = self._probe.env.adapter.replayable and not self._report.tools
        if may_be_empty and is_harmless and script and b"{}" not in script:
            others.append(b"{}")
        return [_Episode(task, [body] * len(script)) for body in others]

    def _other_tasks(self, name: str) -> list[_Episode]:
        without = dict(self._baseline.task)
        value = without.pop(name)
        tasks = [without, {**without, name: _altered(value)}]
        if type(value) is int:
            tasks += [{**without, name: value + step} for step in (1, 2)]
        return [_Episode(task, self._baseline.script) for task in tasks]


async def _play(probe: Probe, episode: _Episode) -> Trace:
    async with probe.session() as session:
        try:
            return await session.play(0, episode.script, task=episode.task)
        except EnvError as refusal:  # of the reset
            return Trace(session.trace.began, [refusal], [session.trace.began])


def _altered(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _altered(each) for key, each in value.items()}
    if isinstance(value, int | float):
        return type(value)(not value)
    return _UNLIKELY_VALUE if isinstance(value, str) else [] if value else value
