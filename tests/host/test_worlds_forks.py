"""Forks of an env that edits files, against a model of what each branch should see."""

import random
from contextlib import AsyncExitStack

import pytest

from rollout import Pool
from tests.support.worlds import slow_in_other_settings, world

LOG = "tree/open.log"
FILES = {f"tree/{a}/{b}/{c}.txt": a + b + c for a in "ab" for b in "cd" for c in "ef"}
FOLDERS = dict.fromkeys(["tree/a", "tree/b", *(name.rpartition("/")[0] for name in FILES)])
MOST_BRANCHES = 7


def is_under(name, folder):
    return f"{name}/".startswith(f"{folder}/")


def draw_action(draw, model, text):
    """Names come from a small set, so that what was deleted is often made again."""
    names = sorted(model.keys() - {LOG})
    files = [name for name in names if model[name] is not None]
    folder = draw.choice(["tree", "scratch", *(name for name in names if model[name] is None)])
    new = f"{folder}/{draw.choice(['a', 'b', 'c', 'd', 'e.txt', 'f.txt'])}"
    choices = [("write_open_file",)]
    if new not in model:
        choices += [("write", new), ("write", new), ("mkdir", new)]
    if files:
        choices += [("write", draw.choice(files)), ("append", draw.choice(files))]
    if len(files) > 1:
        choices.append(("rename", *draw.sample(files, 2)))
    if names:
        choices.append(("delete", draw.choice(names)))
        if new not in model and not is_under(new, moved := draw.choice(names)):
            choices += [("rename", moved, new)] * 2
    do, *paths = draw.choice(choices)
    return {"do": do, "paths": paths, "text": text}


def changed(model, do, paths, text):
    path = paths[0] if paths else LOG
    if do in ("write", "mkdir"):
        return model | {path: text if do == "write" else None}
    if do in ("append", "write_open_file"):
        return model | {path: model[path] + text}
    rest = {name: held for name, held in model.items() if not is_under(name, path)}
    if do == "rename":
        rest |= {paths[1] + name[len(path) :]: model[name] for name in model.keys() - rest.keys()}
    return rest


async def play_branches(pool, seed, moves):
    draw, start = random.Random(seed), FOLDERS | FILES | {LOG: ""}
    async with AsyncExitStack() as held:
        root = await held.enter_async_context(pool.session())
        assert (await root.reset()).observation["files"] == start
        models = {root: start}
        for move in range(moves):
            branch = draw.choice(list(models))
            if len(models) < MOST_BRANCHES and draw.random() < 0.12:
                for fork in await held.enter_async_context(branch.fork(draw.choice([1, 2]))):
                    models[fork] = models[branch]
            else:
                action = draw_action(draw, models[branch], f"move{move}")
                await branch.step(action)
                models[branch] = changed(models[branch], **action)
            seen = await pool.gather_steps(list(models), [{"do": "nothing"}] * len(models))
            assert [each.observation["files"] for each in seen] == list(models.values()), move
        assert len(models) > 1


@pytest.mark.parametrize(
    ("seeds", "moves"), [(range(4), 50), pytest.param(range(4, 16), 100, marks=pytest.mark.slow)]
)
async def test_no_branch_sees_the_changes_of_another(open_path, setting, seeds, moves):
    with world(open_path, "Files", setting, FILES) as made, made.serve() as host:
        async with Pool(host.url, size=MOST_BRANCHES + 1) as pool:
            for seed in seeds:
                await play_branches(pool, seed, moves)


@pytest.mark.parametrize("kind", ["SQLite", "SQLiteWAL", "LiveSubprocess"])
@slow_in_other_settings
async def test_a_fork_has_its_own_database_or_subprocess(open_path, setting, kind):
    with world(open_path, kind, setting) as made, made.serve() as host:
        async with Pool(host.url, size=4) as pool, pool.session() as env:
            await env.reset()
            await env.step({"add": 1})
            async with env.fork(2) as [one, other]:
                await one.step({"add": 10})
                async with one.fork(1) as [grandchild]:
                    family = [env, one, other, grandchild]
                    await pool.gather_steps(family, [{"add": n} for n in (100, 200, 300, 400)])
                    ends = await pool.gather_steps(family, [{"end": True}] * 4)
    assert [each.reward for each in ends] == [101, 211, 301, 411]
