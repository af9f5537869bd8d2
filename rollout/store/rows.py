"""Converts between an episode, which may hold any objects, and the JSON row that is stored."""

import dataclasses
import math
import re
from copy import copy
from typing import Any

from pydantic import ValidationError

from rollout_transports.errors import UsageError
from rollout_transports.json_values import to_json_value
from rollout_transports.messages import StepResult
from rollout_transports.redaction import distinctive_secrets, redacted, secrets_in

from ..episodes.episode import (
    Decision,
    Episode,
    Game,
    Job,
    Judged,
    Name,
    Step,
    add_up_cost,
    own_decisions,
)
from ..episodes.files import EpisodeFiles, without_secrets_in_files
from ..episodes.rules import StoredError, error_text
from .format import JudgeUse, Row, StoredGame, Tokens
from .non_finite import marks_for, with_numbers
from .stored_turns import restore_turns, store_turns

_INTEGER = re.compile(r"-?[0-9]{1,100}")
_FIRST_FIELDS = ("observation", "reward", "done", "metadata")
_SAME_FIELDS = (
    *("outcome", "attempts", "answer", "metrics", "score_errors", "cautions", "requests"),
    *("branched_from", "last_advantage"),
)
"""The fields that an episode and its row hold in the same form."""
_DECISION_FIELDS = [each.name for each in dataclasses.fields(Decision) if each.name != "action"]


def to_row(cell: str, job: Job, episode: Episode) -> Row:
    """Return the row for a finished episode. `RunWriter` takes out its secrets."""
    first, last = episode.first, episode.last_decision
    turns, messages = store_turns(episode) if episode.turns else ([], [])
    in_turns = {id(turn.prompt_ids) for turn in episode.turns}
    given = {
        "task": dict(job.task),
        "meta": dict(job.meta),
        "readings": episode.readings,
        "first": first and {each: getattr(first, each) for each in _FIRST_FIELDS},
        "steps": [_step(step, in_turns) for step in episode.steps],
        # Its action is in no step, and is often what caused the failure.
        "last_decision": last and {"action": last.action, **_decision(last, in_turns)},
        **({"turns": turns, "messages": messages, "tools": episode.tools} if turns else {}),
    }
    non_finite: list[str] = []
    row = Row(
        cell=cell,
        task_index=job.task_index,
        sample=job.sample,
        reward=_finite(episode.reward),
        seconds=round(episode.seconds, 6),
        error=None if episode.error is None else error_text(episode.error),
        tokens=Tokens(**episode.usage) if episode.usage else _tokens(own_decisions(episode)),
        weight=None if episode.weight == 1 else float(episode.weight),
        trained_from=episode.trained_from or None,
        game=_stored_game(episode.game) if episode.game else None,
        rewards={str(name): each for name, each in episode.rewards.items()},
        seats={str(name): each for name, each in episode.seats.items()},
        bonus=_finite(episode.bonus),
        redrawn=episode.redrawn or None,
        files=episode.written.stored() if episode.written else None,
        timing={part: round(seconds, 6) for part, seconds in episode.timing.items()},
        **costs_of(episode),
        **to_json_value(given, on_nan=non_finite.append),
        **{name: getattr(episode, name) for name in _SAME_FIELDS},
    )
    if non_finite:
        row.non_finite = marks_for(to_json_value(given, keep_nan=True))
    return row


def costs_of(episode: Episode) -> dict[str, Any]:
    """Return the fields of a row that hold the episode's cost, and its judges' use and words."""
    if not episode.costs.judges:
        return {"cost": episode.cost, "model_cost": None, "judges": {}, "reasons": {}}
    judges = {
        k: JudgeUse(tokens=Tokens(**v.usage), cost=v.cost) for k, v in episode.costs.judges.items()
    }
    model_cost = episode.costs.model if episode.requests else None
    reasons = dict(episode.reasons)
    return {"cost": episode.cost, "model_cost": model_cost, "judges": judges, "reasons": reasons}


def to_episode(row: Row, *, with_turns: bool = True) -> Episode:
    """Rebuild an episode from its row. Observations and actions stay JSON, and errors text."""

    def decision(fields: Any, action: Any) -> Decision | None:
        if not isinstance(fields, dict):
            return None
        return Decision(
            action, **{name: fields[name] for name in _DECISION_FIELDS if name in fields}
        )

    def reply(fields: dict[str, Any]) -> tuple[Any, Any, bool, dict[str, Any]]:
        get = fields.get
        return get("observation"), get("reward"), get("done", False), get("metadata", {})

    row = with_numbers(row) if row.non_finite else row
    last = row.last_decision
    episode = Episode(
        dict(row.task),
        row.task_index,
        row.sample,
        first=None if row.first is None else StepResult(*reply(row.first)),
        steps=[
            Step(
                step.get("action"),
                *reply(step),
                decision(step.get("decision"), step.get("action")),
                step.get("truncated", False),
                step.get("advantage"),
            )
            for step in row.steps
        ],
        reward=row.reward,
        error=None if row.error is None else StoredError(row.error),
        last_decision=decision(last, last and last.get("action")),
        seconds=row.seconds,
        meta=dict(row.meta),
        readings=row.readings,
        bonus=row.bonus,
        redrawn=bool(row.redrawn),
        weight=1.0 if row.weight is None else row.weight,
        trained_from=row.trained_from or 0,
        tools=row.tools or (),
        usage=row.tokens.counts() if row.tokens else {},
        timing=dict(row.timing),
        reasons=dict(row.reasons),
        **{name: copy(getattr(row, name)) for name in _SAME_FIELDS},
    )
    if row.game or row.seats or row.rewards:
        _restore_players(row, episode)
    if row.requests or not row.timing:  # an older release's may have had a judge
        episode.costs.model = row.model_cost if row.judges else row.cost
    episode.cost = row.cost
    if row.judges:
        episode.costs.judges = {k: Judged(v.tokens.counts(), v.cost) for k, v in row.judges.items()}
        add_up_cost(episode)
    episode.written = EpisodeFiles(row.files) if row.files else None
    try:
        restore_turns(episode, row.turns if with_turns else (), row.messages)
    except (LookupError, TypeError, ValueError, AttributeError):
        raise UsageError(
            f"the turns of task {row.task_index}'s episode are damaged; delete its line"
        ) from None
    return episode


def without_secrets(row: Row, known: set[str]) -> Row:
    """Return the row without its task's secrets, and without the `known` ones."""
    secrets = known | distinctive_secrets(secrets_in([row.task, row.meta]))
    cleaned = {
        name: redacted(value, secrets, by_name=name in ("task", "meta"))
        for name, value in vars(row).items()
        if name not in ("cell", "outcome", "files", "judges", "branched_from", "game")
    }
    cleaned["files"] = row.files and without_secrets_in_files(row.files, secrets)
    return row.model_copy(update=cleaned)


def to_job(row: Row) -> Job:
    return Job(row.task, row.task_index, row.sample, row.meta, deal=row.deal)


def _stored_game(game: Game) -> StoredGame:
    return StoredGame(
        trained=list(map(str, game.trained)),
        order=list(game.order),
        paid_to=game.paid_to,
        zero_sum=game.zero_sum,
        numbered=type(game.trained[0]) is int,
    )


def _restore_players(row: Row, episode: Episode) -> None:
    game = row.game

    def named(name: Name) -> Name:
        is_int = game and game.get("numbered") and _INTEGER.fullmatch(str(name))
        return int(name) if is_int else name

    episode.rewards = {named(name): each for name, each in row.rewards.items()}
    episode.seats = {named(name): each for name, each in row.seats.items()}
    if game:
        trained, order = tuple(map(named, game["trained"])), tuple(game["order"])
        episode.game = Game(trained, order, game["paid_to"], game["zero_sum"])


def _finite(value: float | None) -> float | None:
    return value if value is not None and math.isfinite(value) else None


def _step(step: Step, in_turns: set[int]) -> dict[str, Any]:
    fields = {
        "action": step.action,
        "observation": step.observation,
        "reward": step.reward,
        "done": step.done,
    }
    if step.truncated:
        fields["truncated"] = True
    if step.advantage is not None:
        fields["advantage"] = step.advantage
    if step.metadata:
        fields["metadata"] = step.metadata
    if step.decision and (decision := _decision(step.decision, in_turns)):
        fields["decision"] = decision
    return fields


def _decision(decision: Decision, in_turns: set[int]) -> dict[str, Any]:
    """Return the fields that are set, except prompts whose `id` is among `in_turns`."""
    fields = ((name, getattr(decision, name)) for name in _DECISION_FIELDS)
    empty = (list, tuple, dict)
    return {
        name: value
        for name, value in fields
        if value is not None
        and id(value) not in in_turns
        and not (isinstance(value, empty) and not value)
    }


def _tokens(decisions: list[Decision | None]) -> Tokens | None:
    infos = (each.info for each in decisions if each and isinstance(each.info, dict))
    try:
        used = [Tokens.model_validate(info["usage"]) for info in infos if info.get("usage")]
        prompt, completion = sum(t.prompt for t in used), sum(t.completion for t in used)
        return Tokens(prompt=prompt, completion=completion) if used else None
    except ValidationError:  # a policy's own meaning of "usage"
        return None
