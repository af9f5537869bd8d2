"""Every job takes the options that suit it, with one default and one meaning."""

import inspect
import json
from typing import Any, Literal

import click
import numpy as np
import pytest
from click.testing import CliRunner

import rollout
from rollout import Endpoint, Feeder, Judge, Mix, Pool, SyncPool, UsageError, collect
from rollout.cli import run as run_command
from rollout.cli.flags import Command, flag_for, flags_of
from rollout.cli.main import main
from rollout.options import (
    POOL_ONLY,
    BranchOptions,
    EnvOptions,
    FeederOptions,
    GateOptions,
    GroupOptions,
    ModelOptions,
    PlayOptions,
    RunOptions,
    ScoreOptions,
    ServerOptions,
    StorageOptions,
    TaskOptions,
)
from rollout.options.base import Count, option
from rollout.runs import api
from rollout.runs.planning import POLICY_KEYS
from rollout.runs.sweep_file import ENV_KEYS, TOP_KEYS, plan_sweep
from rollout.trainers.bridge import Bridge
from rollout_envs.builtin.guess import Guess
from tests.support import option_tables
from tests.support.processes import Server
from tests.support.runs import adding, rows

BEST = Guess.policies["best"]
OF_A_RUN = [TaskOptions, PlayOptions, RunOptions, StorageOptions, GateOptions, EnvOptions]
OF_GROUPS = [TaskOptions, PlayOptions, GroupOptions]
JOBS = {
    "Pool": [EnvOptions],
    "SyncPool": [EnvOptions],
    "load": [EnvOptions],
    "check": [EnvOptions],
    "run": OF_A_RUN,
    "sweep": [StorageOptions, GateOptions],
    "rescore": [ScoreOptions, GateOptions],
    "report": [GateOptions],
    "branch": [BranchOptions, ScoreOptions, EnvOptions],
    "collect": OF_GROUPS,
    "Feeder": [*OF_GROUPS, FeederOptions],
    "SyncFeeder": [*OF_GROUPS, FeederOptions],
    "ModelPolicy": [ModelOptions],
    "Judge": [ServerOptions],
}
COMMANDS = {
    **{name: JOBS[name] for name in ("load", "check", "sweep", "rescore", "report")},
    "run": [*OF_A_RUN, ModelOptions],
    "branch": [*JOBS["branch"], ModelOptions],
    "replay": [EnvOptions, ScoreOptions],
}


def expected(job, models):
    lacks = POOL_ONLY if job in ("load", "check") else ()
    return [(model, name) for model in models for name in model.model_fields if name not in lacks]


@pytest.mark.parametrize("job", JOBS)
def test_a_job_has_every_keyword_with_the_one_default(job):
    taken = inspect.signature(getattr(rollout, job)).parameters
    wanted = {name: model.model_fields[name].default for model, name in expected(job, JOBS[job])}
    assert {name: taken[name].default for name in wanted if name in taken} == wanted


async def attempt(job, *arguments, **options):
    """Call a job as far as it checks its options."""
    started = getattr(rollout, job)(*arguments, **options)
    if job == "collect":
        started = started.__aenter__()
    if inspect.isawaitable(started):
        await started


@pytest.mark.parametrize("job", JOBS)
async def test_a_job_checks_each_keyword_that_it_shows(job, tmp_path):
    """A signature alone would hide a model that the job's body has dropped."""
    served = {"base_url": "http://127.0.0.1:1/v1"}
    with SyncPool("builtin:guess", size=1) as pool:
        first, required = {
            **dict.fromkeys(["run", "load", "check"], (["builtin:guess"], {})),
            **dict.fromkeys(["Pool", "SyncPool"], (["builtin:guess"], {"size": 1})),
            **dict.fromkeys(["collect", "Feeder"], ([pool.inner, BEST, []], {})),
            "SyncFeeder": ([pool, BEST, []], {}),
            "sweep": ([{}], {}),
            "rescore": ([tmp_path], {"out": tmp_path / "new"}),
            **dict.fromkeys(["report", "branch"], ([tmp_path], {})),
            "ModelPolicy": (["m"], served),
            "Judge": (["m"], {"rubric": "Be fair.", **served}),
        }[job]
        for model, name in expected(job, JOBS[job]):
            if model.model_fields[name].annotation is not Any:
                with pytest.raises(UsageError, match=f"^{name}"):
                    await attempt(job, *first, **required, **{name: object()})


@pytest.mark.parametrize("job", COMMANDS)
def test_a_command_has_every_flag_and_no_default_of_its_own(job):
    context = main.get_command(None, job).make_context(job, [], resilient_parsing=True)
    values = {flag: context.params.get(p.name) for p in context.command.params for flag in p.opts}
    wanted = {flag_for(model, name) for model, name in expected(job, COMMANDS[job])} - {""}
    assert wanted - values.keys() == set()
    assert {flag for flag in wanted if values[flag]} == set()


OF_A_TRAINER = [EnvOptions, PlayOptions, ModelOptions]


def test_trainers_take_every_option_or_say_why_not():
    refused = set()
    for model in [GroupOptions, *OF_A_TRAINER]:
        for name, field in model.model_fields.items():
            if model is ModelOptions and name in EnvOptions.model_fields:
                continue  # the env's has that name
            try:
                Bridge("builtin:guess", **{name: field.default})
            except UsageError as error:
                refused |= {name} if f"cannot take {name}: " in str(error) else set()
                assert name in refused or str(error).startswith(f"{name} needs"), error
    assert refused.isdisjoint([*EnvOptions.model_fields, *PlayOptions.model_fields])
    assert refused.isdisjoint(["template", "structured", "max_tokens", "reprompts", "out"])
    assert {"temperature", "group_size"} <= refused


def test_a_sweep_file_has_every_key():
    assert {*RunOptions.model_fields, *GateOptions.model_fields} <= set(TOP_KEYS)
    assert {*RunOptions.model_fields, *EnvOptions.model_fields} <= set(ENV_KEYS)
    assert set(ModelOptions.model_fields) <= set(POLICY_KEYS)


def test_only_objects_and_a_second_forfeit_reward_lack_a_flag():
    models = [*OF_A_RUN, ModelOptions]
    lacking = {name for model in models for name in model.model_fields if not flag_for(model, name)}
    assert lacking == {"timeouts", "retry", "on_episode", "forfeit_reward"}


class Planned(Exception):
    """Carries the plan out of a run that is not to be played."""


@pytest.mark.parametrize(
    ("keys", "flags"),
    [
        ({}, ""),
        (
            {"episodes": 3, "first_seed": -2, "reset": {"a": 1}, "samples": 2, "same_start": True},
            '--episodes 3 --first-seed -2 --reset {"a":1} --samples 2 --same-start',
        ),
        (
            {"restarts": 0, "penalty": 0, "metrics": {"top": "max"}, "unfinished_reward": -1},
            "--restarts 0 --penalty 0 --metric top=max --unfinished-reward -1",
        ),
        (
            {"reuse": False, "keepalive": False, "headers": {"X-A": "b:c"}, "chaos": 0.5},
            "--no-reuse --no-keepalive --header X-A:b:c --chaos 0.5",
        ),
    ],
)
async def test_keywords_flags_and_keys_make_the_same_plan(keys, flags, monkeypatch):
    def stop(spec, ray):
        raise Planned(spec)

    monkeypatch.setattr(api, "Driver", stop)
    monkeypatch.setattr(run_command, "Driver", stop)
    with pytest.raises(Planned) as in_python:
        await rollout.run("builtin:guess", "best", **keys)
    by_flags = CliRunner().invoke(run_command.command, ["--policy", "best", *flags.split()])
    tables = {"envs": {"g": {"url": "builtin:guess", **keys}}, "policies": {"best": {}}}
    plans = [in_python.value.args[0], by_flags.exception.args[0], plan_sweep(tables)]

    def summary(plan):
        [env] = plan.envs
        rules = dict(env.cells[0].rules, series=None)
        return dict(env.options), dict(env.settings.options), rules, vars(plan.gate), env.tasks

    assert summary(plans[0]) == summary(plans[1]) == summary(plans[2])


def test_a_new_field_is_a_flag_with_its_check_and_its_help():
    class Extended(PlayOptions, frozen=True):
        max_turns: Count = option(7, "End after N turns.")
        mood: Literal["calm", "wild"] | None = option(None, "The mood.")

    seen = []
    command = click.command(cls=Command, common=["max-turns"])(
        flags_of(Extended, "given")(lambda given: seen.append(given))
    )

    def output(*words):
        return CliRunner().invoke(command, words).output

    output("--max-turns", "2", "--mood", "wild")
    assert seen == [{"max_turns": 2, "mood": "wild"}]
    assert Extended(**seen[0]).decisive() == seen[0]
    assert "use a whole number, 1 or more" in output("--max-turns", "0")
    assert "End after N turns.  [default: 7]" in output("--help")
    assert ("--mood" in output("--help"), "--mood" in output("--help-all")) == (False, True)


@pytest.mark.parametrize("name", main.list_commands(None))
def test_help_is_short_and_help_all_has_every_flag(name):
    command = main.get_command(None, name)
    short, whole = (CliRunner().invoke(command, [each]).output for each in ("--help", "--help-all"))
    assert short.count("\n  -") <= 16
    flags = [each.opts[0] for each in command.params if isinstance(each, click.Option)]
    assert [flag for flag in flags if f"\n  {flag}" not in whole] == []


def test_the_reference_has_the_current_tables():
    page = option_tables.REFERENCE.read_text(encoding="utf-8")
    assert "| `max_steps` |" in page
    assert page == option_tables.current_page(), f"run `{option_tables.REGENERATE}`"


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Pool("builtin:guess", size=1, step_timout=1), "did you mean step_timeout"),
        (lambda: Pool(Endpoint("127.0.0.1:1"), size=1, max_sessions=2), "set it on the Endpoint"),
        (lambda: PlayOptions(max_steps=True), "max_steps is True; use a whole number"),
        (lambda: PlayOptions(penalty=float("nan")), "penalty is nan; use a finite number"),
        (
            lambda: Feeder(Mix({"a": (Pool("builtin:guess", size=1), [], 1)}), BEST, episodes=2),
            "leave out the episodes",
        ),
    ],
)
def test_a_bad_option_is_named(make, message):
    with pytest.raises(UsageError, match=message):
        make()


@pytest.mark.parametrize(
    ("job", "options", "message"),
    [
        ("run", {"retry_failed": True}, "retry_failed needs the run's directory"),
        ("run", {"retry_episodes": np.int64(0)}, "retry_episodes needs the run's directory"),
        ("run", {"moved": True}, "moved needs the run's directory"),
        ("run", {"accept_changes": True}, "accept_changes needs the run's directory"),
        ("run", {"policy": {"policy": "best", "envs": ["a"]}}, "unknown key envs"),
        ("load", {"volatile": "clock"}, "volatile is for replays"),
    ],
)
async def test_an_option_that_would_do_nothing_is_refused(job, options, message):
    with pytest.raises(UsageError, match=message):
        await attempt(job, "builtin:guess", **options)


def test_an_option_that_its_target_would_ignore_is_refused(tmp_path):
    (env := tmp_path / "env.py").touch()
    with pytest.raises(UsageError, match="headers needs a URL"):
        Pool(env, size=1, headers={"X-Key": "a"})
    with pytest.raises(UsageError, match="leave out logprobs"):
        Judge("m", base_url="http://127.0.0.1:1/v1", rubric="Be fair.", logprobs=True)
    with pytest.raises(UsageError, match="its second item"):
        Mix({"a": (Pool("builtin:guess", size=1), [], 1, {"tasks": [{}]})})


@pytest.mark.parametrize("env", ["127.0.0.1:1", Endpoint("127.0.0.1:1")])
def test_every_default_may_be_given(env):
    defaults = {name: each.default for name, each in EnvOptions.model_fields.items()}
    assert Pool(env, size=1, **defaults).size == 1


def test_none_stands_for_a_default_that_is_off_or_empty():
    assert RunOptions(meta=None, same_start=None, reset=None, metrics=None).changed() == {}
    with pytest.raises(UsageError, match="step_timeout is None"):
        EnvOptions(step_timeout=None)


def test_numpy_numbers_are_read_and_never_rounded():
    given = RunOptions(samples=np.int64(2), penalty=np.float32(0.5), max_steps=np.array(3))
    assert json.dumps(given.changed()) == '{"max_steps": 3, "penalty": 0.5, "samples": 2}'
    with pytest.raises(UsageError, match="use a whole number"):
        RunOptions(samples=np.array(1.5))


def test_a_field_that_needs_a_value_never_becomes_a_switch():
    class Extended(PlayOptions, frozen=True):
        greeting: str = option("", "The first words.")

    with pytest.raises(TypeError, match="greeting needs a metavar"):
        flags_of(Extended, "given")


def test_a_whole_number_may_be_written_as_a_float():
    assert repr(ModelOptions(run_tokens=1e6).run_tokens) == "1000000"


def test_options_show_no_secret():
    given = [
        EnvOptions(headers={"X-Key": "hush"}, env_vars="A=hush"),
        RunOptions(reset={"k": "hush"}, score={"base_url": "http://a:hush@127.0.0.1:1"}),
        ModelOptions(extra_body={"key": "hush"}),
    ]
    assert "hush" not in repr(given)
    with pytest.raises(UsageError) as refused:
        EnvOptions(headers=["X-Key: hush"])
    assert "hush" not in f"{refused.value} {refused.value.__context__}"


async def tasks_played(source, *arguments, **options):
    async with collect(source, BEST, *arguments, **options) as groups:
        episodes = [episode async for group in groups for episode in group.episodes]
    return sorted((each.env or "", each.task["seed"], *each.meta.values()) for each in episodes)


async def test_collect_and_a_mix_read_tasks_as_a_run_does(tmp_path):
    (path := tmp_path / "tasks.csv").write_text("seed,note\n4,a\n9,b\n11,c\n")
    options = {"meta": "note", "episodes": 2}
    await rollout.run("builtin:guess", BEST, tasks=path, out=tmp_path / "run", **options)
    stored = sorted(("", e["task"]["seed"], e["meta"]["note"]) for e in rows(tmp_path / "run"))
    async with Pool("builtin:guess", size=2) as pool:
        assert await tasks_played(pool, path, **options) == stored == [("", 4, "a"), ("", 9, "b")]
        seeds = {"episodes": 1, "first_seed": 7}
        mix = Mix({"file": (pool, str(path), 2, options), "seeds": (pool, None, 1, seeds)})
        assert await tasks_played(mix) == [("file", 4, "a"), ("file", 9, "b"), ("seeds", 7)]


async def test_a_feeder_plays_a_split_and_resumes_it_once_open():
    with Server("tests.support.task_env:app") as server:
        async with Pool(server.url, size=2) as pool:
            options = {"split": "test", "episodes": 3, "max_staleness": 0}
            async with Feeder(pool, adding, **options) as feeder:
                groups, state = await feeder.take(1), feeder.state_dict()
            with pytest.raises(UsageError, match="open the feeder before"):
                Feeder(pool, adding, **options).load_state_dict(state)
            async with Feeder(pool, adding, **options) as feeder:
                feeder.load_state_dict(state)
                groups += await feeder.take(5)
    assert [each.task for each in groups] == [{"split": "test", "index": n} for n in range(3)]


async def test_an_endless_iterable_takes_episodes_and_reset():
    async with Pool("builtin:guess", size=2) as pool:
        played = await tasks_played(pool, iter(dict, None), episodes=2, reset={"seed": 5})
    assert played == [("", 5)] * 2


async def test_chaos_cuts_any_pool():
    async with Pool("builtin:guess", size=4, chaos=0.2) as pool:
        assert len(await tasks_played(pool, episodes=20)) == 20
    assert pool.stats().reconnects > 0


async def test_thresholds_hold_in_python(tmp_path):
    out, bounds = tmp_path / "run", {"thresholds": ["mean>=1", "mean>1"]}
    results = [
        await rollout.run("builtin:guess", "best", episodes=5, out=out, **bounds),
        await rollout.sweep({"envs": {"g": "builtin:guess"}, "policies": {"best": {}}, **bounds}),
        await rollout.rescore(out, out=tmp_path / "new", score="last", **bounds),
        rollout.report(out, **bounds),
    ]
    assert [(each.ok, each.breaches) for each in results] == [
        (False, ["missed mean>1 (was 1)"])
    ] * 4
    assert rollout.report(out, thresholds="mean>=1", strict=True).ok
    with pytest.raises(UsageError, match="no figure is called top"):
        await rollout.run(thresholds=["top>1"])


async def test_strict_fails_a_run_whose_score_is_in_doubt():
    options = {"episodes": 30, "policy": lambda episode: {"wait_seconds": 0}, "max_steps": 1}
    lenient = await rollout.run("builtin:wait", **options)
    strict = await rollout.run("builtin:wait", **options, strict=True)
    assert (lenient.ok, strict.ok) == (True, False)
    assert strict.breaches == [f"the score is in doubt: {e.kind}" for e in lenient.cells[0].doubts]


async def test_a_run_takes_the_options_of_training_and_stores_what_affects_results(tmp_path):
    seen, options = [], {"episodes": 2, "max_steps": 1, "out": tmp_path}

    def wrong(episode):
        return {"guess": 1}

    await rollout.run(policy=wrong, unfinished_reward=-2, on_episode=seen.append, **options)
    assert [each.reward for each in seen] == [-2, -2]
    [cell] = json.loads((tmp_path / "run.json").read_text())["cells"]
    assert cell["settings"]["unfinished_reward"] == -2
    assert (await rollout.run(policy=wrong, unfinished_reward=-2, restarts=1, **options)).ok
    with pytest.raises(UsageError, match="unfinished_reward was -2"):
        await rollout.run(policy=wrong, **options)
