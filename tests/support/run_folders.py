"""Run directories made up from rewards, for testing what reads them."""

import json
import random


def row(cell, task, sample, reward, **fields):
    step = {"action": {"guess": 50}, "observation": {"hint": "higher"}, "reward": reward}
    return {
        "cell": cell,
        "task_index": task,
        "task": {"seed": task},
        "sample": sample,
        "outcome": "done" if reward is not None else "lost",
        "reward": reward,
        "seconds": 0.5,
        "first": {"observation": {"hint": "begin", "level": task}, "reward": None, "done": False},
        "steps": [{**step, "done": True}],
        **fields,
    }


def rows_of(cell, rewards):
    """`rewards` has a list of samples for each task. `None` is a lost episode."""
    return [
        row(cell, task, sample, reward)
        for task, samples in enumerate(rewards)
        for sample, reward in enumerate(samples)
    ]


def write_run(directory, rows, **cells):
    """A cell is its policy's name on the env "guess", unless `cells` gives other fields by id."""
    directory.mkdir(parents=True, exist_ok=True)
    planned = dict.fromkeys(cells, 0)
    with (directory / "episodes.jsonl").open("w") as file:
        for each in rows:
            planned[each["cell"]] = planned.get(each["cell"], 0) + 1
            print(json.dumps(each), file=file)
    manifest = [
        {"id": name, "env": "guess", "policy": name, "episodes": count, **cells.get(name, {})}
        for name, count in planned.items()
    ]
    (directory / "run.json").write_text(
        json.dumps({"format": 1, "kind": "sweep", "cells": manifest})
    )
    return directory


def varied_run(directory, tasks=60):
    """Three models on two envs, with every kind of result, and not quite finished."""
    draw, rows, cells = random.Random(0), [], {}
    for env in ("guess", "coding"):
        hardness = [draw.gauss(0, 0.2) for _ in range(tasks)]
        for model, skill in (("large-32b", 0.7), ("medium-8b", 0.67), ("small-1b", 0.35)):
            name = f"{env}/{model}"
            cells[name] = {"env": env, "policy": model, "episodes": tasks * 4}
            for number in range(tasks * 4 - 9 * (name == "coding/large-32b")):
                task, sample = divmod(number, 4)
                level = min(1, max(0, skill - hardness[task] + draw.gauss(0, 0.2)))
                reward = float(draw.random() < level) if env == "guess" else round(level, 2)
                each = row(name, task, sample, reward, seconds=draw.lognormvariate(2 * skill, 0.5))
                each["steps"][0]["decision"] = {"info": {"text": 'Halve it.\n{"guess": 50}'}}
                each["tokens"] = {"prompt": draw.randrange(4000), "completion": draw.randrange(300)}
                if (luck := draw.random()) < 0.01:
                    error = f"EpisodeLost: step {number} differed in a replay"
                    each |= {"outcome": "lost", "reward": None, "error": error, "attempts": 6}
                elif luck < 0.1 and skill < 0.5:
                    each |= {"outcome": "truncated", "reward": 0.0, "steps": []}
                    each["error"] = "the model gave no valid action"
                    each["last_decision"] = {"info": {"text": "Fifty, I think."}}
                rows.append(each)
    return write_run(directory, rows, **cells)
