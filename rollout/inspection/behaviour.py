"""Experiments on an episode: repeat it, vary its seed, reuse its socket, and crowd it."""

from collections import Counter
from collections.abc import Awaitable, Callable
from contextlib import suppress
from time import monotonic

import anyio

from rollout_envs.adapter import Adapter, says_whether_to_replay
from rollout_envs.recognition import takes_tool_calls
from rollout_transports.errors import ServerFull

from ..pages.units import counted
from .findings import CheckReport
from .probe import Probe, Trace
from .variation import Place, carried_over, find_volatile, mismatches, paths_of, varying

_MOST_RUNS = 10  # a coin toss in the env goes unseen once in 512 checks
_FEWEST_RUNS = 4
_SLOW = 30  # seconds, after which a slow env is let off with the fewest runs
_PAUSE = 1.2  # long enough to move a clock that counts whole seconds
_OTHER_SEEDS = 8
_CONFIRMATIONS = 3
_NO_ACTION = "no step was played; give --action or --policy"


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

    async def examine(self, progress: Callable[[str], None]) -> None:
        await self._repeat(progress)
        progress("trying other seeds")
        await self._vary_seed()
        progress("reusing a session")
        await self._reuse()
        progress("playing two sessions at once")
        await self._crowd()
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
        elif self._stepped:
            self._find("honours_seed", False, "every seed that was tried gave the same episode")
        else:
            self._find("honours_seed", None, f"every seed gave the same reset, and {_NO_ACTION}")

    async def _reuse(self) -> None:
        async def second_episode() -> Trace:
            async with self._probe.session() as trial:
                await trial.play(1, self._script)
                if trial.link.error is not None:  # an action ended the session
                    return await self._play(0)
                return await trial.play(0, self._script)

        if leaked := await self._effect_of(second_episode):
            self._find("clean_reset", False, f"an earlier episode changed {_some(leaked)}")
        else:
            self._find_no_effect("clean_reset", "an earlier episode on the socket changed nothing")

    async def _crowd(self) -> None:
        # The first run is left out, because the capacity probe came between it and the second.
        if carried := carried_over(self._runs[1:], paths_of(self._random)):
            self._find("isolated", False, f"each session goes on from the last in {_some(carried)}")
            return
        leaked = None
        if not self._alone:
            with suppress(ServerFull):
                leaked = await self._effect_of(self._interleaved) or await self._state_leak()
        if leaked is None:
            self._find("isolated", None, "two sessions could not be held at once")
        elif leaked:
            self._find("isolated", False, f"another session changed {_some(leaked)}")
        else:
            self._find_no_effect("isolated", "a session playing alongside changed nothing")

    async def _interleaved(self) -> Trace:
        async with self._probe.session() as ours, self._probe.session() as rival:
            await ours.reset(0)
            await rival.reset(1)
            for body in self._script:
                await rival.step(body)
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

    async def _effect_of(self, disturbed: Callable[[], Awaitable[Trace]]) -> list[str]:
        """The fields that differ each time the episode is disturbed, and never when it is not."""
        seen = always = self._differs(await disturbed())
        if not self._beyond_chance(seen):
            return []
        for _ in range(_CONFIRMATIONS):
            self._random |= self._differs(await self._play(0))
            again = self._differs(await disturbed())
            seen, always = seen | again, always & again
        if effect := self._beyond_chance(always):
            return effect
        self._random |= seen
        return []

    def _beyond_chance(self, places: set[Place]) -> list[str]:
        # In a random env, a reward that has been steady may only have been unlucky.
        chancy = {*paths_of(self._random), *(("reward", "done") if self._random else ())}
        return [path for path in paths_of(places) if path not in chancy]

    def _judge_replay(self) -> None:
        report, adapter = self._report, self._probe.env.adapter
        if report.isolated is False:
            self._find("replayable", False, "sessions share state")
        elif self._random:
            fields = _some(report.random_fields)
            self._find(
                "replayable", False, f"runs with the same seed and actions differed in {fields}"
            )
        elif not adapter.replayable or replays_tools_unasked(report, adapter):
            why = "tools may act on the outside world" if report.tools else "the adapter forbids it"
            self._find("replayable", False, f"the runs agreed, but {why}")
        elif not self._stepped:
            self._find("replayable", None, f"the resets agreed, but {_NO_ACTION}")
        else:
            runs, steps = len(self._runs), len(self._runs[0].replies) - 1
            agreed = f"{runs} runs of {counted(steps, 'step')} agreed"
            self._find("replayable", True, f"{agreed}; side effects cannot be seen")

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
        return await self._probe.play(variant, self._script, pause=pause)


def replays_tools_unasked(report: CheckReport, adapter: Adapter) -> bool:
    """Whether a replay would call tools again, and nobody has told the adapter if it may."""
    callable_ = report.tools and takes_tool_calls(adapter, report.schema) is not False
    return bool(callable_) and not says_whether_to_replay(adapter)


def _some(paths: list[str]) -> str:
    more = f" and {len(paths) - 6} more" if len(paths) > 6 else ""
    return ", ".join(path[:80] for path in paths[:6]) + more
