"""Experiments on an episode: repeat it, vary its seed, reuse its socket, and crowd it."""

from collections import Counter
from collections.abc import Awaitable, Callable, Iterable, Sequence
from contextlib import suppress
from functools import partial
from itertools import chain, repeat
from time import monotonic
from typing import TypeAlias

import anyio

from rollout_envs.adapters.adapter import Adapter, says_whether_to_replay
from rollout_envs.adapters.recognition import takes_tool_calls
from rollout_transports.errors import EnvError, RolloutError, ServerFull

from ..pages.units import counted
from .findings import CheckReport
from .probe import Probe, Trace, backwards
from .variation import Place, carried_over, changes, find_volatile, mismatches, paths_of, varying

_MOST_RUNS = 10  # a coin toss in the env goes unseen once in 512 checks
_FEWEST_RUNS = 4
_SLOW = 30  # seconds, after which a slow env is let off with the fewest runs
_PAUSE = 1.2  # long enough to move a clock that counts whole seconds
_OTHER_SEEDS = 8
_CONFIRMATIONS = 3
_NO_ACTION = "no step was played; give --action or --policy"
_HOST_IT = "host the env's code to give each episode its own memory and files"
_IF_IT_COUNTS = "If the env counts its resets, host its code, or name the task in each reset"
_NOT_PRIVATE = "the env keeps that in a shared path, or somewhere that is not private"

_Play: TypeAlias = Callable[[Sequence[bytes]], Awaitable[Trace]]


class Behaviour:
    """`runs` are plays of one episode, each alone on a new session, and the first is given."""

    def __init__(
        self, probe: Probe, script: list[bytes], first: Trace, report: CheckReport, *, alone: bool
    ) -> None:
        self._probe = probe
        self._script = script
        self._runs = [first]
        self._report = report
        self._alone = alone or report.capacity == 1
        self._volatile = set(probe.env.adapter.volatile)
        self._stepped = bool(script) or first.over
        self._random: set[Place] = set()
        self._backwards = backwards(script)
        self._usual_backwards: Trace | None = None
        self._counts_on_a_socket = False

    async def examine(
        self, progress: Callable[[str], None], rival: list[bytes], untouched: Trace | None
    ) -> None:
        """`rival` is what other episodes play.

        `untouched` is a play of the script backwards that came before every other step.
        """
        await self._repeat(progress)
        progress("trying other seeds")
        await self._vary_seed()
        progress("looking for what earlier sessions left")
        if self._backwards:
            with suppress(RolloutError):  # an env may not take them in this order
                self._usual_backwards = await self._probe.play(0, self._backwards)
        if self._probe.disk and _has_error(self._usual_backwards) and not _has_error(self._runs[0]):
            self._report.notes["order"] = "they were also played last first, on purpose"
        if left := await self._left_over(untouched):
            self._find("clean_reset", None, "even a new socket does not start clean")
            self._find_sharing(f"what earlier sessions left changed {_some(left)}")
        else:
            progress("reusing a session")
            await self._reuse(rival)
            progress("playing two sessions at once")
            await self._crowd(rival)
        self._report.random_fields = paths_of(self._random)
        self._judge_replay()

    async def _repeat(self, progress: Callable[[str], None]) -> None:
        started, runs = monotonic(), self._runs
        while len(runs) < (_MOST_RUNS if monotonic() - started < _SLOW else _FEWEST_RUNS):
            progress(f"repeating the episode, run {len(runs) + 1} of up to {_MOST_RUNS}")
            runs.append(await self._play(0, pause=_PAUSE if len(runs) == 1 else 0))
        found, declared = find_volatile(runs, self._script), self._volatile
        kinds = sorted(Counter(found.values()).items())
        remarks = [", ".join(counted(count, kind) for kind, count in kinds)] if found else []
        if hidden := paths_of(varying(runs, found) - varying(runs, {*found, *declared})):
            remarks.append(
                f"declared volatile, but not seen to be a clock or an id: {_some(hidden)}"
            )
        self._volatile |= set(found)
        self._random = varying(runs, self._volatile)
        self._report.volatile = sorted(self._volatile)
        self._report.random_fields = paths_of(self._random)
        if remarks:
            self._report.notes["volatile"] = "; ".join(remarks)

    async def _vary_seed(self) -> None:
        matters = False
        for variant in range(1, min(_OTHER_SEEDS, len(self._runs)) + 1):
            if self._random or matters:
                break
            other = await self._play(variant)
            if matters := bool(self._differs(other)):  # or else it was rare luck, so try again
                again = [await self._play(variant) for _ in range(2)]
                self._random |= varying([other, *again], self._volatile)
        if self._random:
            where = "resets" if min(self._random)[0] == 0 else "steps, after equal resets"
            self._find("honours_seed", False, f"one seed gave different {where}")
        elif matters:
            self._find("honours_seed", True, "one seed gives one episode, and another a new one")
        elif self._probe.disk and self._differs(await self._probe.play(0, self._script, deal=1)):
            note = "it deals its problems in order, and the host gives each task the next one"
            self._find("honours_seed", False, note)
        elif self._stepped:
            self._find("honours_seed", False, "every seed that was tried gave the same episode")
        else:
            self._find("honours_seed", None, f"every seed gave the same reset, and {_NO_ACTION}")

    async def _left_over(self, untouched: Trace | None) -> list[str]:
        """The fields in which the first play of a script differed from many later ones.

        An env that has once written a file or a global may write the same again in every episode.
        """
        if varying(self._runs[1:], self._volatile):
            return []
        plays = [(self._script, self._runs[0], self._runs[1])]
        if untouched and self._usual_backwards:
            plays.append((self._backwards, untouched, self._usual_backwards))
        for script, first, later in plays:
            if changed := mismatches(first, later, self._volatile):
                for number in range(2 * len(self._runs)):  # or else it was luck, or a clock
                    again = await self._probe.play(0, script, pause=0 if number else _PAUSE)
                    if mismatches(later, again, self._volatile):
                        return []
                return paths_of(changed)
        return []

    async def _reuse(self, rival: list[bytes]) -> None:
        async def second_episode(script: Sequence[bytes], first: list[bytes] = rival) -> Trace:
            async with self._probe.session() as trial:
                await trial.play(1, first)
                if trial.link.error is None:  # or else an action ended the session
                    return await trial.play(0, script)
            return await self._probe.play(0, script)

        leaked = await self._effect_of(second_episode)
        if leaked and not mismatches(
            await second_episode(self._script),
            await second_episode(self._script, first=[]),
            self._volatile,
        ):
            self._counts_on_a_socket = True
            note = f"an earlier reset changed {_some(leaked)}, with steps or without"
            self._find("clean_reset", None, f"{note}. {_IF_IT_COUNTS}; if not, use --no-reuse")
        elif leaked := leaked or await self._effect_backwards(second_episode):
            self._find("clean_reset", False, f"an earlier episode changed {_some(leaked)}")
        else:
            self._find_no_effect("clean_reset", "an earlier episode on the socket changed nothing")

    async def _crowd(self, rival: list[bytes]) -> None:
        # The first run is left out, because the capacity probe came between it and the second.
        if carried := carried_over(self._runs[1:], paths_of(self._random)):
            how = f"each session goes on from the last in {_some(carried)}"
            if await self._moved_by_steps(carried):
                self._find_sharing(how)
            else:
                self._find("isolated", None, f"{how}, with steps or without. {_IF_IT_COUNTS}")
            return
        leaked = None
        if not self._alone:
            with suppress(ServerFull):
                leaked = await self._leak_from(rival)
        if leaked is None:
            self._find("isolated", None, "two sessions could not be held at once")
        elif leaked:
            self._find_sharing(f"another session changed {_some(leaked)}")
        else:
            self._find_no_effect("isolated", "a session playing alongside changed nothing")

    async def _moved_by_steps(self, carried: list[str]) -> bool:
        """Whether a field goes on by another amount past a session that takes no step.

        Each amount is taken twice, since a counter may wrap round.
        """
        runs = [await self._play(0)]
        for script in [[], self._script] * 2:
            await self._probe.play(0, script)
            runs.append(await self._play(0))
        moves = (steps for path, steps in changes(runs).items() if path in carried)
        return any(set(steps[::2]).isdisjoint(steps[1::2]) for steps in moves)

    async def _leak_from(self, rival: list[bytes]) -> list[str]:
        """Another session acts before each of our steps, and between one and the next."""
        ahead = [[body] for body in rival]
        schedules = [ahead, [[], *ahead]]
        if self._usual_backwards:
            schedules.append([[], *([body] for body in self._backwards)])
        plays: list[_Play] = [partial(self._interleaved, each) for each in schedules]
        for play in [*plays, self._interrupted]:
            if leaked := await self._effect_of(play):
                return leaked
        reading_first = partial(self._interleaved, [rival])
        return await self._effect_backwards(reading_first) or await self._state_leak()

    async def _interleaved(self, turns: Iterable[list[bytes]], script: Sequence[bytes]) -> Trace:
        """`turns` holds what the other session sends before each of our steps."""
        async with self._probe.session() as ours, self._probe.session() as rival:
            await ours.reset(0)
            await rival.reset(1)
            for body, turn in zip(script, chain(turns, repeat([])), strict=False):
                for each in turn:
                    await rival.step(each)
                await ours.step(body)
            return ours.run

    async def _interrupted(self, script: Sequence[bytes]) -> Trace:
        """Before each step another session resets and closes, as an env does that cleans up."""
        async with self._probe.session() as ours:
            await ours.reset(0)
            for body in script:
                await self._probe.play(1, [])
                await ours.step(body)
            return ours.run

    async def _state_leak(self) -> list[str]:
        """The fields of an idle session's state that move each time another session plays.

        This needs no determinism, so it also finds out an env that is random.
        """
        async with self._probe.session() as ours, self._probe.session() as rival:
            await ours.reset(0)
            before = await ours.state() or {}
            moved = set(before)
            for variant in range(1, _CONFIRMATIONS + 1):
                if not moved or rival.link.error is not None:
                    return []
                await rival.play(variant, self._script[:variant])
                after = await ours.state() or before
                moved = {name for name in moved if after.get(name) != before.get(name)}
                before = after
            if moved:  # a clock moves with nobody playing, too
                await anyio.sleep(_PAUSE)
                after = await ours.state() or {}
                moved = {name for name in moved if after.get(name) == before.get(name)}
        return [f"the state's {name}" for name in sorted(moved)]

    async def _effect_of(self, disturbed: _Play) -> list[str]:
        return await self._effect_on(self._script, self._runs[0], disturbed, self._random)

    async def _effect_backwards(self, disturbed: _Play) -> list[str]:
        """In the usual order, an episode's own writes may cover what another has left."""
        if (usual := self._usual_backwards) is None:
            return []
        return await self._effect_on(self._backwards, usual, disturbed, set(self._random))

    async def _effect_on(
        self, script: list[bytes], usual: Trace, disturbed: _Play, random: set[Place]
    ) -> list[str]:
        """The fields that differ each time the episode is disturbed, and never when it is not.

        Those that differ by chance are added to `random`.
        """
        seen = always = mismatches(usual, await disturbed(script), self._volatile)
        if not _beyond_chance(seen, random):
            return []
        for _ in range(_CONFIRMATIONS):
            random |= mismatches(usual, await self._probe.play(0, script), self._volatile)
            again = mismatches(usual, await disturbed(script), self._volatile)
            seen, always = seen | again, always & again
        if effect := _beyond_chance(always, random):
            return effect
        random |= seen
        return []

    def _judge_replay(self) -> None:
        report, adapter = self._report, self._probe.env.adapter
        if report.isolated is False:
            self._find("replayable", False, "sessions share state")
        elif self._random:
            fields = _some(report.random_fields)
            self._find(
                "replayable", False, f"runs with the same seed and actions differed in {fields}"
            )
        elif self._counts_on_a_socket:
            self._find("replayable", False, "an episode depends on the resets before it")
        elif not adapter.replayable or replays_tools_unasked(report, adapter):
            why = "tools may act on the outside world" if report.tools else "the adapter forbids it"
            self._find("replayable", False, f"the runs agreed, but {why}")
        elif not self._stepped:
            self._find("replayable", None, f"the resets agreed, but {_NO_ACTION}")
        else:
            runs, steps = len(self._runs), len(self._runs[0].replies) - 1
            agreed = f"{runs} runs of {counted(steps, 'step')} agreed"
            self._find("replayable", True, f"{agreed}; side effects cannot be seen")

    def _find_sharing(self, how: str) -> None:
        self._find("isolated", False, f"{how}; {_NOT_PRIVATE if self._probe.disk else _HOST_IT}")

    def _find_no_effect(self, name: str, note: str) -> None:
        if self._random:
            self._find(name, None, "nothing was seen to leak, but the random fields could hide it")
        elif self._stepped:
            self._find(name, True, note)
        else:
            self._find(name, None, _NO_ACTION)

    def _find(self, name: str, verdict: bool | None, note: str) -> None:
        setattr(self._report, name, verdict)
        self._report.notes[name] = note

    def _differs(self, run: Trace) -> set[Place]:
        return mismatches(self._runs[0], run, self._volatile)

    async def _play(self, variant: int, pause: float = 0) -> Trace:
        """Always the first deal, so that only the seed sets the variants apart."""
        return await self._probe.play(variant, self._script, pause=pause, deal=0)


def replays_tools_unasked(report: CheckReport, adapter: Adapter) -> bool:
    """Whether a replay would call tools again, and nobody has told the adapter if it may."""
    callable_ = report.tools and takes_tool_calls(adapter, report.schema) is not False
    return bool(callable_) and not says_whether_to_replay(adapter)


def _has_error(run: Trace | None) -> bool:
    return run is not None and any(isinstance(each, EnvError) for each in run.replies)


def _beyond_chance(places: set[Place], random: set[Place]) -> list[str]:
    # In a random env, a reward that has been steady may only have been unlucky.
    chancy = {*paths_of(random), *(("reward", "done") if random else ())}
    return [path for path in paths_of(places) if path not in chancy]


def _some(paths: list[str]) -> str:
    more = f" and {len(paths) - 6} more" if len(paths) > 6 else ""
    return ", ".join(path[:80] for path in paths[:6]) + more
