"""What an episode's own process and files cost, beside a copy of the env's folder.

CPU is the user and system time of this process and all below it, ended ones included. The kernel
frees mounts in threads of its own, which only the whole machine's CPU shows: read that column on
an idle machine. An episode or a fork is charged for its end too, and a copy not for its removal.
"""

import asyncio
import os
import shutil
import subprocess
import tempfile
import time
from collections.abc import Iterator
from contextlib import AsyncExitStack, chdir, contextmanager, suppress
from pathlib import Path
from statistics import median

import psutil

import rollout
from tests.support import machines
from tests.support.hosts import hosting

from .table import at_most, show

FILES, FILE_BYTES, EDITS, ROUNDS = 2_000, 20_000, 20, 5
PLAIN = """
class Editor:
    def reset(self):
        return {}

    def step(self, action: dict):
        for number in range(action["edits"]):
            with open(f"data/{number}/0.txt", "a") as file:
                file.write("edited")
        return {}, 0.0, False

app = Editor
"""
OPENENV = f"""{PLAIN}
from openenv.core.env_server import Action, Environment, Observation, State, create_fastapi_app

class Edit(Action):
    edits: int

class Env(Environment):
    state = State()

    def reset(self, seed=None, episode_id=None, **kwargs):
        return Observation()

    def step(self, action, timeout_s=None, **kwargs):
        Editor().step(action.model_dump())
        return Observation(reward=0.0)

app = create_fastapi_app(Env, Edit, Observation)
"""
COPIERS = {
    "`cp -r`": lambda source, target: subprocess.run(["cp", "-r", source, target], check=True),
    "`shutil.copytree`": shutil.copytree,
}
Cost = list[float]  # milliseconds of our CPU, of the machine's CPU, and on the clock


def family() -> list[psutil.Process]:
    return [psutil.Process(), *psutil.Process().children(recursive=True)]


def cpu_seconds() -> tuple[float, float]:
    ours, machine = 0.0, psutil.cpu_times()
    for each in family():
        with suppress(psutil.NoSuchProcess):
            ours += sum(each.cpu_times()[:4])
    return ours, machine.user + machine.nice + machine.system + machine.irq + machine.softirq


@contextmanager
def measured(costs: list[Cost], count: int) -> Iterator[None]:
    before, began = cpu_seconds(), time.perf_counter()
    yield
    wall = time.perf_counter() - began
    time.sleep(0.2)  # for processes that are still ending
    spent = [now - then for now, then in zip(cpu_seconds(), before, strict=True)]
    costs.append([1000 * each / count for each in (*spent, wall)])


def megabytes() -> float:
    """The host's proportional set size and page tables."""
    total = 0
    for each in family()[1:]:
        with suppress(psutil.NoSuchProcess, FileNotFoundError, IndexError):
            tables = Path(f"/proc/{each.pid}/status").read_text().split("VmPTE:")[1].split()[0]
            total += each.memory_full_info().pss + 1024 * int(tables)
    return total / 1e6


def make_folder(folder: Path, files: int) -> None:
    for number in range(files):
        path = folder / f"data/{number // 50}/{number % 50}.txt"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(os.urandom(FILE_BYTES))


def copy(folder: Path, costs: dict[str, list[Cost]]) -> None:
    for name, copier in COPIERS.items():
        with (
            tempfile.TemporaryDirectory(dir=folder.parent) as target,
            measured(costs.setdefault(name, []), 1),
        ):
            copier(folder, f"{target}/copy")


async def session_size(pool: rollout.Pool, count: int) -> float:
    """The megabytes of one more session that has made its edits."""
    async with pool.session() as first:
        await first.reset()  # which waits for the import
        before = megabytes()
        async with pool.sessions(count) as envs:
            await pool.gather_resets(envs)
            await pool.gather_steps(envs, [{"edits": EDITS}] * count)
            return (megabytes() - before) / count + EDITS * FILE_BYTES / 1e6


async def play(pool: rollout.Pool, count: int, costs: dict[str, list[Cost]]) -> None:
    """Time new episodes, and then forks, one at a time."""
    with measured(costs.setdefault("a new episode", []), count):
        for _ in range(count):
            async with pool.session() as env:
                await env.reset()
                await env.step({"edits": 0})
    async with pool.sessions(count) as parents:
        await pool.gather_resets(parents)
        await pool.gather_steps(parents, [{"edits": EDITS}] * count)
        with measured(costs.setdefault(f"a fork after {EDITS} edits", []), count):
            for parent in parents:
                async with parent.fork(1) as [fork]:
                    await fork.step({"edits": 0})


def medians(costs: list[Cost]) -> Cost:
    return [median(each) for each in zip(*costs, strict=True)]


async def compare(folder: Path, files: int, setting: str, count: int) -> None:
    """Each round copies the folder and plays every env, so that all see the same machine."""
    copies, played, sizes, pools = {}, {}, {}, {}
    for name, code in ("plain", PLAIN), ("openenv", OPENENV):
        (folder / f"{name}_env.py").write_text(code)
    (folder / "openenv.yaml").write_text("app: openenv_env:app")
    async with AsyncExitStack() as stack:
        stack.enter_context(chdir(folder))
        served = hosting(".", cwd=folder, python=machines.python(setting))
        targets = {"an openenv app under `rollout serve`": stack.enter_context(served).url}
        if setting == machines.AS_IS:
            targets["an openenv app as `Local`"] = "local:openenv_env:app"
            targets["a plain class as `Local`"] = "local:plain_env:app"
        for name, target in targets.items():
            pools[name] = await stack.enter_async_context(rollout.Pool(target, size=count + 1))
            sizes[name] = await session_size(pools[name], count)
        for _ in range(ROUNDS):
            copy(folder, copies)
            for name, pool in pools.items():
                await play(pool, count, played.setdefault(name, {}))
    quickest = [min(each) for each in zip(*map(medians, copies.values()), strict=True)]
    rows = [[name, *(f"{it:.0f}" for it in medians(copies[name])), "", ""] for name in copies]
    for name, jobs in played.items():
        for job, costs in jobs.items():
            shares = [ours / peer for ours, peer in zip(medians(costs), quickest, strict=True)]
            cells = (f"{ms:.1f} ({it:.3f}x)" for ms, it in zip(medians(costs), shares, strict=True))
            size = sizes[name]
            verdict = f"{at_most(max(shares), 0.1)}; {at_most(size, 12, ' MB')}"
            rows.append(
                [f"{job}, {name}", *cells, f"{size:.1f}", verdict * (setting == machines.AS_IS)]
            )
    how = "overlays" if machines.has_namespaces(setting) else "namespaces denied"
    show(
        f"{files:,} files and {files * FILE_BYTES / 1e6:.0f} MB, with {how}: ms, and the share of "
        "the quicker copy",
        ["job", "CPU", "the machine's CPU", "wall", "MB a session", ""],
        rows,
    )


def main() -> None:
    cases = [(FILES, machines.AS_IS, 40), (10 * FILES, machines.AS_IS, 40)]
    for files, setting, count in [*cases, (FILES, machines.DENIED, 2)]:
        with tempfile.TemporaryDirectory() as top:
            make_folder(folder := Path(top, "env"), files)
            asyncio.run(compare(folder, files, setting, count))


if __name__ == "__main__":
    main()
