"""Tests whether an episode repeats: by its seed, on a reused socket, and beside other sessions."""

from collections import Counter
from collections.abc import Awaitable, Callable, Iterable, Sequence
from contextlib import suppress
from functools import partial
from itertools import chain, repeat
from time import monotonic
from typing import TypeAlias

import anyio

from rollout_envs.adapters.adapter import Adapter, sets_replayable
from rollout_envs.adapters.recognition import takes_tool_calls
from rollout_transports.errors import EnvError, RolloutError, ServerFull

from ..pages.units import counted
from .findings import CheckReport
from .probe import Probe, Trace, reversed_script
from .variation import (
    StepField,
    carried_over,
    changes,
    find_volatile,
    mismatches,
    paths_of,
    varying,
)

_MAX_RUNS = 10  # a coin toss in the env goes unseen once in 512 checks
_MIN_RUNS = 4
_SLOW_SECONDS = 30  # an env that takes longer gets only the minimum of runs
_PAUSE = 1.2  # seconds: enough to move a clock that counts whole seconds
_OTHER_SEEDS = 8
_CONFIRMATIONS = 3
_NO_ACTION = "no step was played; give --action or --policy"
_HOSTING_FIX = "host the env's code to give each episode its own memory and files"
_COUNTING_FIX = "If the env counts its resets, host its code, or name the task in each reset"
_NOT_PRIVATE = "the env keeps that in a shared path, or somewhere that is not private"

_Play: TypeAlias = Callable[[Sequence[bytes]], Awaitable[Trace]]


class RepeatabilityExperiments:
    """Plays one script under varying conditions, and writes what that shows into the report.

    `first` is a run of the script that has already been played, alone on a new session.
    """

    def __init__(
        self, probe: Probe, script: list[bytes], first: Trace, report: CheckReport, max_open: int
    ) -> None:
        self._probe = probe
        self._script = script
        self._runs = [first]
        self._report = report
        self._one_session_only = 1 in (max_open, report.capacity)
        self._volatile = set(probe.env.adapter.volatile)
        self._stepped = bool(script) or first.over
        self._random: set[StepField] = set()
        self._reversed = reversed_script(script)
        self._reversed_run: Trace | None = None
        self._counts_resets = False

    async def examine(
        self, progress: Callable[[str], None], other_script: list[bytes], pristine: Trace | None
    ) -> None:
        """Run every experiment. Other episodes play `other_script`.

        `pristine` is a run of the reversed script from before the check sent any other step.
        """
        await self._repeat(progress)
        progress("trying other seeds")
        await self._vary_seed()
        progress("looking for what earlier sessions left")
        if self._reversed:
            with suppress(RolloutError):  # an env may refuse actions out of order
                self._reversed_run = await self._probe.play(0, self._reversed)
        if self._probe.disk and _has_error(self._reversed_run) and not _has_error(self._runs[0]):
            self._report.notes["order"] = "they were also played last first, on purpose"
        if left := await self._fields_left_changed(pristine):
            self._record("clean_reset", None, "even a new socket does not start clean")
            self._record_sharing(f"what earlier sessions left changed {_listed(left)}")
        else:
            progress("reusing a session")
            await self._test_reuse(other_script)
            progress("playing two sessions at once")
            await self._test_isolation(other_script)
        self._report.random_fields = paths_of(self._random)
        self._judge_replay()

    async def _repeat(self, progress: Callable[[str], None]) -> None:
        """Repeat the episode, and sort the fields that differ into volatile and random ones."""
        started, runs = monotonic(), self._runs
        while len(runs) < (_MAX_RUNS if monotonic() - started < _SLOW_SECONDS else _MIN_RUNS):
            progress(f"repeating the episode, run {len(runs) + 1} of up to {_MAX_RUNS}")
            runs.append(await self._play(0, pause=_PAUSE if len(runs) == 1 else 0))
        found, declared = find_volatile(runs, self._script), self._volatile
        kinds = sorted(Counter(found.values()).items())
        remarks = [", ".join(counted(count, kind) for kind, count in kinds)] if found else []
        if hidden := paths_of(varying(runs, found) - varying(runs, {*found, *declared})):
            remarks.append(
                f"declared volatile, but not seen to be a clock or an id: {_listed(hidden)}"
            )
        self._volatile |= set(found)
        self._random = varying(runs, self._volatile)
        self._report.volatile = sorted(self._volatile)
        self._report.random_fields = paths_of(self._random)
        if remarks:
            self._report.notes["volatile"] = "; ".join(remarks)

    async def _vary_seed(self) -> None:
        differs = partial(mismatches, self._runs[0], volatile=self._volatile)
        matters = False
        for variant in range(1, min(_OTHER_SEEDS, len(self._runs)) + 1):
            if self._random or matters:
                break
            other = await self._play(variant)
            if matters := bool(differs(other)):  # repeat, in case of chance
                again = [await self._play(variant) for _ in range(2)]
                self._random |= varying([other, *again], self._volatile)
        if self._random:
            where = "resets" if min(self._random)[0] == 0 else "steps, after equal resets"
            self._record("honours_seed", False, f"one seed gave different {where}")
        elif matters:
            self._record("honours_seed", True, "one seed gives one episode, and another a new one")
        elif self._probe.disk and differs(await self._probe.play(0, self._script, deal=1)):
            note = "it deals its problems in order, and the host gives each task the next one"
            self._record("honours_seed", False, note)
        elif self._stepped:
            self._record("honours_seed", False, "every seed that was tried gave the same episode")
        else:
            self._record("honours_seed", None, f"every seed gave the same reset, and {_NO_ACTION}")

    async def _fields_left_changed(self, pristine: Trace | None) -> list[str]:
        """Return the fields in which the first run of a script differed from many later ones.

        An env that has once written a file or a global may write the same again in every episode.
        """
        if varying(self._runs[1:], self._volatile):
            return []
        plays = [(self._script, self._runs[0], self._runs[1])]
        if pristine and self._reversed_run:
            plays.append((self._reversed, pristine, self._reversed_run))
        for script, first, later in plays:
            if changed := mismatches(first, later, self._volatile):
                for number in range(2 * len(self._runs)):  # rule out chance and clocks
                    again = await self._probe.play(0, script, pause=0 if number else _PAUSE)
                    if mismatches(later, again, self._volatile):
                        return []
                return paths_of(changed)
        return []

    async def _test_reuse(self, other_script: list[bytes]) -> None:
        async def second_episode(
            script: Sequence[bytes], first: list[bytes] = other_script
        ) -> Trace:
            async with self._probe.session() as session:
                await session.play(1, first)
                if session.link.error is None:  # an action may have ended the session
                    return await session.play(0, script)
            return await self._probe.play(0, script)

        leaked = await self._effect_of(second_episode)
        if leaked and not mismatches(
            await second_episode(self._script),
            await second_episode(self._script, first=[]),
            self._volatile,
        ):
            self._counts_resets = True
            note = f"an earlier reset changed {_listed(leaked)}, with steps or without"
            self._record("clean_reset", None, f"{note}. {_COUNTING_FIX}; if not, use --no-reuse")
        elif leaked := leaked or await self._effect_reversed(second_episode):
            self._record("clean_reset", False, f"an earlier episode changed {_listed(leaked)}")
        else:
            self._record_clean("clean_reset", "an earlier episode on the socket changed nothing")

    async def _test_isolation(self, other_script: list[bytes]) -> None:
        # The first run is left out, because the capacity probe came between it and the second.
        if carried := carried_over(self._runs[1:], paths_of(self._random)):
            how = f"each session goes on from the last in {_listed(carried)}"
            if await self._moved_by_steps(carried):
                self._record_sharing(how)
            else:
                self._record("isolated", None, f"{how}, with steps or without. {_COUNTING_FIX}")
            return
        leaked = None
        if not self._one_session_only:
            with suppress(ServerFull):
                leaked = await self._leak_from(other_script)
        if leaked is None:
            self._record("isolated", None, "two sessions could not be held at once")
        elif leaked:
            self._record_sharing(f"another session changed {_listed(leaked)}")
        else:
            self._record_clean("isolated", "a session playing alongside changed nothing")

    async def _moved_by_steps(self, carried: list[str]) -> bool:
        """Return whether a field advances by another amount across a session that takes no step.

        Each amount is measured twice, since a counter may wrap round.
        """
        runs = [await self._play(0)]
        for script in [[], self._script] * 2:
            await self._probe.play(0, script)
            runs.append(await self._play(0))
        moves = (steps for path, steps in changes(runs).items() if path in carried)
        return any(set(steps[::2]).isdisjoint(steps[1::2]) for steps in moves)

    async def _leak_from(self, other_script: list[bytes]) -> list[str]:
        """Return the fields that change when another session acts between the steps."""
        ahead = [[body] for body in other_script]
        schedules = [ahead, [[], *ahead]]
        if self._reversed_run:
            schedules.append([[], *([body] for body in self._reversed)])
        plays: list[_Play] = [partial(self._interleaved, each) for each in schedules]
        for play in [*plays, self._with_other_closing]:
            if leaked := await self._effect_of(play):
                return leaked
        reading_first = partial(self._interleaved, [other_script])
        return await self._effect_reversed(reading_first) or await self._state_leak()

    async def _interleaved(self, turns: Iterable[list[bytes]], script: Sequence[bytes]) -> Trace:
        """Play the script while another session sends one of `turns` before each step."""
        async with self._probe.session() as ours, self._probe.session() as other:
            await ours.play(0)
            await other.play(1)
            for body, turn in zip(script, chain(turns, repeat([])), strict=False):
                for each in turn:
                    await other.step(each)
                await ours.step(body)
            return ours.trace

    async def _with_other_closing(self, script: Sequence[bytes]) -> Trace:
        """Play the script while another session resets and closes before each step."""
        async with self._probe.session() as ours:
            await ours.play(0)
            for body in script:
                await self._probe.play(1)
                await ours.step(body)
            return ours.trace

    async def _state_leak(self) -> list[str]:
        """Return the fields of an idle session's state that change each time another session plays.

        This needs no determinism, so it also works for a random env.
        """
        async with self._probe.session() as ours, self._probe.session() as other:
            await ours.play(0)
            before = await ours.state() or {}
            moved = set(before)
            for variant in range(1, _CONFIRMATIONS + 1):
                if not moved or other.link.error is not None:
                    return []
                await other.play(variant, self._script[:variant])
                after = await ours.state() or before
                moved = {name for name in moved if after.get(name) != before.get(name)}
                before = after
            if moved:  # leave out clocks, which move while no session plays
                await anyio.sleep(_PAUSE)
                after = await ours.state() or {}
                moved = {name for name in moved if after.get(name) == before.get(name)}
        return [f"the state's {name}" for name in sorted(moved)]

    async def _effect_of(self, disturbed: _Play) -> list[str]:
        return await self._effect_on(self._script, self._runs[0], disturbed, self._random)

    async def _effect_reversed(self, disturbed: _Play) -> list[str]:
        """Use the reversed script, since an episode's own writes may hide another's."""
        if (baseline := self._reversed_run) is None:
            return []
        return await self._effect_on(self._reversed, baseline, disturbed, set(self._random))

    async def _effect_on(
        self, script: list[bytes], baseline: Trace, disturbed: _Play, random: set[StepField]
    ) -> list[str]:
        """Return the fields that differ each time the episode is disturbed, and never otherwise.

        Fields that differ by chance are added to `random`.
        """
        seen = always = mismatches(baseline, await disturbed(script), self._volatile)
        if not _beyond_chance(seen, random):
            return []
        for _ in range(_CONFIRMATIONS):
            random |= mismatches(baseline, await self._probe.play(0, script), self._volatile)
            again = mismatches(baseline, await disturbed(script), self._volatile)
            seen, always = seen | again, always & again
        if effect := _beyond_chance(always, random):
            return effect
        random |= seen
        return []

    def _judge_replay(self) -> None:
        report, adapter = self._report, self._probe.env.adapter
        if report.isolated is False:
            self._record("replayable", False, "sessions share state")
        elif self._random:
            fields = _listed(report.random_fields)
            self._record(
                "replayable", False, f"runs with the same seed and actions differed in {fields}"
            )
        elif self._counts_resets:
            self._record("replayable", False, "an episode depends on the resets before it")
        elif not adapter.replayable or would_replay_tools(report, adapter):
            why = "tools may act on the outside world" if report.tools else "the adapter forbids it"
            self._record("replayable", False, f"the runs agreed, but {why}")
        elif not self._stepped:
            self._record("replayable", None, f"the resets agreed, but {_NO_ACTION}")
        else:
            runs, steps = len(self._runs), len(self._runs[0].replies) - 1
            agreed = f"{runs} runs of {counted(steps, 'step')} agreed"
            self._record("replayable", True, f"{agreed}; side effects cannot be seen")

    def _record_sharing(self, how: str) -> None:
        self._record(
            "isolated", False, f"{how}; {_NOT_PRIVATE if self._probe.disk else _HOSTING_FIX}"
        )

    def _record_clean(self, name: str, note: str) -> None:
        """Record that no leak was seen, which is proof only if steps were played and steady."""
        if self._random:
            self._record(
                name, None, "nothing was seen to leak, but the random fields could hide it"
            )
        elif self._stepped:
            self._record(name, True, note)
        else:
            self._record(name, None, _NO_ACTION)

    def _record(self, name: str, verdict: bool | None, note: str) -> None:
        setattr(self._report, name, verdict)
        self._report.notes[name] = note

    async def _play(self, variant: int, pause: float = 0) -> Trace:
        """Play a variant as the host's first problem, so that only the seed sets variants apart."""
        return await self._probe.play(variant, self._script, pause=pause, deal=0)


def would_replay_tools(report: CheckReport, adapter: Adapter) -> bool:
    """Return whether a replay would call tools again, though the adapter never allowed that."""
    has_callable_tools = report.tools and takes_tool_calls(adapter, report.schema) is not False
    return bool(has_callable_tools) and not sets_replayable(adapter)


def _has_error(run: Trace | None) -> bool:
    return run is not None and any(isinstance(each, EnvError) for each in run.replies)


def _beyond_chance(fields: set[StepField], random: set[StepField]) -> list[str]:
    # In a random env, a reward that has been steady may only have been unlucky.
    unreliable = {*paths_of(random), *(("reward", "done") if random else ())}
    return [path for path in paths_of(fields) if path not in unreliable]


def _listed(paths: list[str]) -> str:
    more = f" and {len(paths) - 6} more" if len(paths) > 6 else ""
    return ", ".join(path[:80] for path in paths[:6]) + more
