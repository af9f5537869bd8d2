"""Whether the actions and the reset's arguments reach the env, and in which shape they would.

A server that takes a body of the wrong shape often plays its defaults, and says nothing.
"""

from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, suppress
from dataclasses import dataclass, replace
from typing import Any

from rollout_transports.errors import EnvError, LinkLost, RolloutError
from rollout_transports.messages import StepResult
from rollout_transports.wire.routes import Routes, is_about_the_task
from rollout_transports.wire.shape import Wire, as_wire, how_to_state

from ..pool.env_settings import EnvSettings
from .findings import CheckReport
from .probe import Probe, Trace
from .variation import find_volatile, mismatches, paths_of, varying

_REPEATS = 3
_MOST_RIVALS = 3
_MOST_ARGUMENTS = 8
_NO_SUCH_VALUE = "rollout-check"
_ACTIONS: dict[str, list[dict[str, str]]] = {
    "http": [{"action": "wrapped"}, {"action": "bare"}, {"action": "query"}],
    "ws": [
        {"action": "wrapped"},
        {"action": "bare"},
        {"action": "wrapped", "action_key": "action"},
        {"action": "wrapped", "action_key": "data.action"},
    ],
}
_RESETS = {"http": ["body", "query"], "ws": ["body", "bare"]}


@dataclass(frozen=True)
class _Play:
    task: Mapping[str, Any]
    script: Sequence[bytes]


@dataclass(frozen=True, order=True)
class _Effect:
    """What a change to an episode did. The greater of two is the better proof."""

    taken: bool = False
    """Whether the episode itself could be played."""
    on_rewards: bool = False
    places: int = 0
    is_sure: bool = False
    """Whether no random field could have hidden an effect."""

    @property
    def verdict(self) -> bool | None:
        return True if self.places else False if self.is_sure else None


@dataclass
class Arrival:
    """`wire` starts as the one in use, and ends as the one that works best."""

    open_probe: Callable[[Wire], AbstractAsyncContextManager[Probe]]
    env: EnvSettings
    routes: Routes
    report: CheckReport
    task: Mapping[str, Any]
    script: Sequence[bytes]
    wire: Wire
    has_own_frames: bool = False

    @property
    def _is_known(self) -> bool:
        """Whether the server's code is known to us, so that no other shape could fit."""
        ours = self.env.own_copies or self.env.adapter.dialect != "standard"
        return ours or self.routes.is_stock

    async def try_actions(self) -> None:
        report, is_http = self.report, self.env.transport == "http"
        if not (is_http or self._is_known):
            async with self.open_probe(self.wire) as probe:
                with suppress(RolloutError):
                    await _played(probe, _Play(self.task, self.script[:1]))
                self.has_own_frames = probe.has_own_frames
        said = self._is_known or (self.routes.says_action if is_http else not self.has_own_frames)
        in_doubt = not said or bool(self.wire.action and not self._is_known)
        rivals = [_Play(self.task, each) for each in self._other_scripts(may_be_empty=in_doubt)]
        if not rivals:
            report.notes["actions_arrive"] = "give two different actions to find out"
            return
        shapes = _ACTIONS[self.env.transport or "ws"] if in_doubt else []
        # A server that echoes the request answers any two differently, so all shapes are compared.
        best, wire = await self._best(
            shapes, lambda probe: self._effect(probe, rivals), all_of_them=is_http and not said
        )
        if best.places and wire == self.wire and not (said or wire.action or wire.action_key):
            wire = as_wire(wire, shapes[0]) if is_http or self.has_own_frames else wire
        report.actions_arrive = best.verdict
        if best.places:
            shape = f"sent {(wire.action_key and f'under {wire.action_key}') or wire.action}, "
            note = f"{shape * (wire != self.wire)}different actions gave different replies"
        elif best.is_sure:
            note = "different actions gave the same replies"
            if not said and (is_http or self.has_own_frames):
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

    async def try_naming_the_task(self, given: Sequence[str]) -> None:
        """A server that does not describe its step may keep an env for each task."""
        name = next(filter(is_about_the_task, given), None)
        unsaid = self.env.transport == "http" and not (self._is_known or self.routes.says_action)
        if not (name and unsaid and self.script) or self.wire.session:
            return
        for shape in [{}] if self.wire.action else _ACTIONS["http"][:2]:
            without = as_wire(self.wire, shape)
            named = replace(without, session=name)
            with suppress(RolloutError):
                if await self._needs(named, without):
                    self.wire = replace(self.wire, session=name)
                    return

    async def _needs(self, wire: Wire, other: Wire) -> bool:
        """Whether the episode goes steadily on one wire, and otherwise on the other."""
        play = _Play(self.task, self.script)
        async with self.open_probe(wire) as probe:
            runs = [await _played(probe, play) for _ in range(_REPEATS + 1)]
        if not all(isinstance(each, StepResult) for each in runs[0].replies):
            return False
        noise = paths_of(varying(runs, ()))
        try:
            async with self.open_probe(other) as probe:
                others = [await _played(probe, play) for _ in range(2)]
        except LinkLost:
            return True
        return all(mismatches(runs[0], each, noise) for each in others) and ("reward" not in noise)

    async def try_arguments(self, given: Sequence[str]) -> None:
        """`given` are the user's own. Without any, the seed may still show the reset's shape."""
        is_http = self.env.transport == "http"
        said = self._is_known or (is_http and self.routes.says_reset and not self.wire.reset)
        is_open = not said and (is_http or self.has_own_frames or bool(given))
        names = list(given[:_MOST_ARGUMENTS]) or ["seed"] * is_open
        found: dict[Wire, dict[str, _Effect]] = {}

        async def together(probe: Probe) -> _Effect:
            each = {name: await self._effect(probe, self._other_tasks(name)) for name in names}
            found[probe.connector.settings.dialect.wire] = each
            taken = any(effect.taken for effect in each.values())
            return _Effect(taken, places=sum(bool(effect.places) for effect in each.values()))

        if not names:
            return
        shapes = (
            [{"reset": each} for each in _RESETS[self.env.transport or "ws"]] if is_open else []
        )
        best, wire = await self._best(shapes, together, all_of_them=is_http and len(names) > 1)
        effects = next((v for k, v in found.items() if k.reset == wire.reset), None)
        if given and is_http and is_open and best.places == len(names) and not wire.reset:
            wire = replace(wire, reset="body")
        self.wire = wire
        if given and best.taken:
            effects = effects or next(iter(found.values()))
            self.report.arguments_arrive = {name: effects[name].verdict for name in names}
            self.report.notes["arguments_arrive"] = self._about(effects)

    def _about(self, effects: dict[str, _Effect]) -> str:
        if not (idle := [name for name, effect in effects.items() if not effect.places]):
            return f"changing {', '.join(effects)} changed the replies"
        takes = self.routes.reset.names() if not self.routes.is_stock else ()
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
            async with self.open_probe(wire) as probe:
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
        if self.env.transport != "http":
            return dialect.frame("step", b'{"a":1}'), dialect.frame("reset", b'{"a":1}')
        routes = Routes(dialect.wire, await probe.connector.api())
        return routes.action, dialect.wire.action_key, dialect.wire.reset == "query"

    async def _effect(self, probe: Probe, rivals: Sequence[_Play]) -> _Effect:
        """Of the first rival whose replies differ each time, where the usual ones never do."""
        usual = _Play(self.task, self.script)
        try:
            runs = [await _played(probe, usual) for _ in range(_REPEATS)]
        except RolloutError:
            return _Effect()
        if not any(isinstance(each, StepResult) for each in runs[0].replies[bool(self.script) :]):
            return _Effect()
        harmless = {*probe.adapter.volatile, *find_volatile(runs, self.script)}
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

    def _other_scripts(self, *, may_be_empty: bool) -> Iterator[list[bytes]]:
        """Other actions that were given. An empty one is what a wrong shape amounts to anyway."""
        others = list(dict.fromkeys(self.script))[1 : 1 + _MOST_RIVALS]
        if may_be_empty and self.env.adapter.replayable and not self.report.tools:
            others += [b"{}"] * (bool(self.script) and b"{}" not in self.script)
        for body in others:
            yield [body] * len(self.script)

    def _other_tasks(self, name: str) -> list[_Play]:
        without = {key: value for key, value in self.task.items() if key != name}
        value = self.task[name]
        tasks = [without, {**without, name: _changed(value)}]
        if type(value) is int:
            tasks += [{**without, name: value + step} for step in (1, 2)]
        return [_Play(task, self.script) for task in tasks]


async def _played(probe: Probe, play: _Play) -> Trace:
    async with probe.session() as trial:
        try:
            await probe.start(trial, play.task)
        except EnvError as refusal:
            return Trace(trial.run.began, [refusal], [trial.run.began])
        for body in play.script:
            await probe.step(trial, body)
        return trial.run


def _changed(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _changed(each) for key, each in value.items()}
    if isinstance(value, int | float):
        return type(value)(not value)
    return _NO_SUCH_VALUE if isinstance(value, str) else [] if value else value
