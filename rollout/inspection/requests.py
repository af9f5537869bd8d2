"""Whether the actions and the reset's arguments reach the env, and in which shape they would.

A server that takes a body of the wrong shape often plays its defaults, and says nothing.
"""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from rollout_transports.errors import EnvError, LinkLost, RolloutError
from rollout_transports.messages import StepResult
from rollout_transports.wire.routes import Routes, is_about_the_task
from rollout_transports.wire.shape import Wire, as_wire, how_to_state

from .findings import CheckReport
from .probe import Probe, Trace
from .variation import find_volatile, mismatches, paths_of, varying

_REPEATS = 3
_MOST_RIVALS = 3
_MOST_ARGUMENTS = 8
_NO_SUCH_VALUE = "rollout-check"
_HTTP_ACTIONS = [{"action": "wrapped"}, {"action": "bare"}, {"action": "query"}]
_WS_ACTIONS = [
    {"action": "wrapped"},
    {"action": "bare"},
    {"action": "wrapped", "action_key": "action"},
    {"action": "wrapped", "action_key": "data.action"},
]


class _Play(NamedTuple):
    task: Mapping[str, Any]
    script: Sequence[bytes]


@dataclass(frozen=True)
class _Effect:
    """What a change to an episode did."""

    taken: bool = False
    """Whether the episode itself could be played."""
    on_rewards: bool = False
    places: int = 0
    is_sure: bool = False
    """Whether no random field could have hidden an effect."""
    parts: dict[str, "_Effect"] = field(default_factory=dict)
    """That of each argument, if several were changed in turn."""

    @property
    def verdict(self) -> bool | None:
        return True if self.places else False if self.is_sure else None


class Arrival:
    """`wire` starts as the one in use, and ends as the one that works best.

    `probe` has played the `script` once. `given` names the user's own arguments for the reset.
    """

    def __init__(
        self,
        probe: Probe,
        routes: Routes,
        report: CheckReport,
        script: Sequence[bytes],
        given: list[str],
    ) -> None:
        env = probe.env
        self.wire = env.wire
        self._probe = probe
        self._routes = routes
        self._report = report
        self._usual = _Play(probe.task, script)
        self._given = given
        self._is_http = env.transport == "http"
        # If the server's code is known to us, no other shape could fit.
        self._is_known = env.own_copies or env.adapter.dialect != "standard" or routes.is_stock
        declared = routes.says_action if self._is_http else not probe.has_own_frames
        self._says_action = self._is_known or declared

    async def examine(self) -> None:
        await self._try_naming_the_task()
        await self._try_actions()
        await self._try_arguments()

    async def _try_actions(self) -> None:
        report, said = self._report, self._says_action
        in_doubt = not said or bool(self.wire.action and not self._is_known)
        rivals = self._other_scripts(may_be_empty=in_doubt)
        if not rivals:
            report.notes["actions_arrive"] = "give two different actions to find out"
            return
        shapes = (_HTTP_ACTIONS if self._is_http else _WS_ACTIONS) if in_doubt else []
        # A server that echoes the request answers any two differently, so all shapes are compared.
        best, wire = await self._best(
            shapes,
            lambda probe: self._effect(probe, rivals),
            all_of_them=self._is_http and not said,
        )
        if best.places and wire == self.wire and not (said or wire.action or wire.action_key):
            wire = as_wire(wire, shapes[0])
        report.actions_arrive = best.verdict
        if best.places:
            shape = f"sent {(wire.action_key and f'under {wire.action_key}') or wire.action}, "
            note = f"{shape * (wire != self.wire)}different actions gave different replies"
        elif best.is_sure:
            note = "different actions gave the same replies"
            if not said:
                report.problem = (
                    f"the server seems to ignore its actions: {note}, in every shape. Give actions "
                    "that should differ, or state the shape with "
                    + how_to_state("action_key", "KEY")
                )
        else:
            note = "no difference was seen, but random fields could hide one"
        if best.taken:
            report.notes["actions_arrive"] = note
        self.wire = wire

    async def _try_naming_the_task(self) -> None:
        """A server that does not describe its step may keep an env for each task."""
        name = next(filter(is_about_the_task, self._given), None)
        unsaid = self._is_http and not self._says_action
        if not (name and unsaid and self._usual.script) or self.wire.session:
            return
        for shape in [{}] if self.wire.action else _HTTP_ACTIONS[:2]:
            without = as_wire(self.wire, shape)
            named = replace(without, session=name)
            with suppress(RolloutError):
                if await self._needs(named, without):
                    self.wire = replace(self.wire, session=name)
                    return

    async def _needs(self, wire: Wire, other: Wire) -> bool:
        """Whether the episode goes steadily on one wire, and otherwise on the other."""
        async with self._probe.changed(wire=wire) as probe:
            runs = [await _played(probe, self._usual) for _ in range(_REPEATS + 1)]
        if not all(isinstance(each, StepResult) for each in runs[0].replies):
            return False
        noise = paths_of(varying(runs, ()))
        try:
            async with self._probe.changed(wire=other) as probe:
                others = [await _played(probe, self._usual) for _ in range(2)]
        except LinkLost:
            return True
        return all(mismatches(runs[0], each, noise) for each in others) and ("reward" not in noise)

    async def _try_arguments(self) -> None:
        """If none was given, the seed may still show the reset's shape."""
        given, is_http = self._given, self._is_http
        said = self._is_known or (is_http and self._routes.says_reset and not self.wire.reset)
        in_doubt = not said and (is_http or self._probe.has_own_frames or bool(given))
        if not (given or in_doubt):
            return
        names = given[:_MOST_ARGUMENTS] or ["seed"]

        async def together(probe: Probe) -> _Effect:
            each = {name: await self._effect(probe, self._other_tasks(name)) for name in names}
            taken = any(effect.taken for effect in each.values())
            arrived = sum(bool(effect.places) for effect in each.values())
            return _Effect(taken, places=arrived, parts=each)

        shapes = [{"reset": "body"}, {"reset": "query" if is_http else "bare"}] if in_doubt else []
        best, self.wire = await self._best(shapes, together, all_of_them=is_http and len(names) > 1)
        if given and is_http and in_doubt and best.places == len(names) and not self.wire.reset:
            self.wire = replace(self.wire, reset="body")
        if given and best.taken:
            self._report.arguments_arrive = {name: best.parts[name].verdict for name in names}
            self._report.notes["arguments_arrive"] = self._about(best.parts)

    def _about(self, effects: dict[str, _Effect]) -> str:
        if not (idle := [name for name, effect in effects.items() if not effect.places]):
            return f"changing {', '.join(effects)} changed the replies"
        takes = self._routes.reset.names() if not self._routes.is_stock else ()
        listed = f"; the server takes {', '.join(takes):.300}" * bool(takes)
        return f"changing {', '.join(idle)} showed no effect: it is ignored, or its default{listed}"

    async def _best(
        self,
        shapes: Sequence[Mapping[str, str]],
        measure: Callable[[Probe], Awaitable[_Effect]],
        *,
        all_of_them: bool,
    ) -> tuple[_Effect, Wire]:
        """The wire in use stays, unless another shows more."""
        best, chosen, sent = _Effect(), self.wire, set[object]()
        for wire in [self.wire, *(as_wire(self.wire, shape) for shape in shapes)]:
            async with self._probe.changed(wire=wire) as probe:
                if (sample := await self._sample(probe)) in sent:
                    continue
                effect = await measure(probe)
            more = (effect.on_rewards, effect.places) > (best.on_rewards, best.places)
            if not sent or more:
                best, chosen = effect, wire
            sent.add(sample)
            if best.places and not all_of_them:
                break
        return best, chosen

    async def _sample(self, probe: Probe) -> object:
        """What this probe would send, since several wires can come to the same."""
        dialect = probe.connector.settings.dialect
        if not self._is_http:
            return dialect.frame("step", b'{"a":1}'), dialect.frame("reset", b'{"a":1}')
        routes = Routes(dialect.wire, await probe.connector.api())
        return routes.action, dialect.wire.action_key, dialect.wire.reset == "query"

    async def _effect(self, probe: Probe, rivals: Sequence[_Play]) -> _Effect:
        """Of the first rival whose replies differ each time, where the usual ones never do."""
        usual = self._usual
        try:
            runs = [await _played(probe, usual) for _ in range(_REPEATS)]
        except RolloutError:
            return _Effect()
        if not any(isinstance(each, StepResult) for each in runs[0].replies[bool(usual.script) :]):
            return _Effect()
        harmless = {*probe.env.adapter.volatile, *find_volatile(runs, usual.script)}
        for rival in rivals:
            with suppress(RolloutError):  # which is no reply to compare
                places = None
                for _ in range(_REPEATS):
                    noise = set(paths_of(varying(runs, harmless)))
                    seen = mismatches(runs[0], await _played(probe, rival), harmless)
                    places = {each for each in seen & (places or seen) if each[1] not in noise}
                    if not places:
                        break
                    runs.append(await _played(probe, usual))
                else:
                    return _Effect(True, "reward" in paths_of(places or ()), len(places or ()))
        return _Effect(True, is_sure=not varying(runs, harmless))

    def _other_scripts(self, *, may_be_empty: bool) -> list[_Play]:
        """Other actions that were given. An empty one is what a wrong shape amounts to anyway."""
        task, script = self._usual
        others = list(dict.fromkeys(script))[1 : 1 + _MOST_RIVALS]
        is_harmless = self._probe.env.adapter.replayable and not self._report.tools
        if may_be_empty and is_harmless and script and b"{}" not in script:
            others.append(b"{}")
        return [_Play(task, [body] * len(script)) for body in others]

    def _other_tasks(self, name: str) -> list[_Play]:
        without = dict(self._usual.task)
        value = without.pop(name)
        tasks = [without, {**without, name: _changed(value)}]
        if type(value) is int:
            tasks += [{**without, name: value + step} for step in (1, 2)]
        return [_Play(task, self._usual.script) for task in tasks]


async def _played(probe: Probe, play: _Play) -> Trace:
    async with probe.session() as trial:
        try:
            await trial.start(play.task)
        except EnvError as refusal:
            return Trace(trial.run.began, [refusal], [trial.run.began])
        for body in play.script:
            await trial.step(body)
        return trial.run


def _changed(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _changed(each) for key, each in value.items()}
    if isinstance(value, int | float):
        return type(value)(not value)
    return _NO_SUCH_VALUE if isinstance(value, str) else [] if value else value
