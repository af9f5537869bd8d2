"""Stored episodes for other programs: chats to fine-tune on, and a table."""

import itertools
import json
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from rollout_envs.adapters.model_text import split_reasoning
from rollout_transports.errors import UsageError

from ..agents.chat import Message, retry_reason
from ..agents.chat_tokens import with_parsed_arguments
from ..agents.conversations import place_calls, without_empty_fields
from ..agents.training_rows import trained_views
from ..agents.turn import turns_of, with_new_messages
from ..episodes.episode import Episode, Turn
from ..episodes.rules import FINISHED, reaches
from ..models.completion import STOP_SEQUENCE
from ..pages.files import atomic_write
from ..store.format import Cell, Row
from ..store.reader import read_manifest, read_rows
from ..store.rows import to_episode

_Chat = tuple[list[Message], Sequence[Any]]
"""A chat's messages, and the tools that the model had in it."""

_BATCH = 1000
_CUT = ("length", "content_filter")  # such a reply would teach a model to stop in mid-sentence
_NO_PROMPTS = "with no prompts"
_TEXTS = ("directory", "cell", "env", "policy", "outcome", "error", "answer")
_COUNTS = ("task_index", "sample", "attempts", "length", "policy_version", "deal", "trained_from")
_NUMBERS = ("reward", "bonus", "seconds", "cost", "weight", "last_advantage")
_TOKENS = ("prompt_tokens", "completion_tokens", "cached_tokens", "reasoning_tokens")
_AS_JSON = (
    *("task", "meta", "first", "steps", "last_decision", "messages", "turns", "tools"),
    *("readings", "score_errors", "cautions", "timing", "requests", "reasons", "judges"),
    *("branched_from", "rewards", "seats"),
)


class Export:
    """Exports runs. `counts` has how many episodes were `written`, and why the others were not."""

    def __init__(self, directories: Sequence[Path], min_score: float | None) -> None:
        self.counts: Counter[str] = Counter()
        manifests = {each: read_manifest(each) for each in directories}
        self._cells = {each: manifest.cells for each, manifest in manifests.items()}
        self._records = [each for each, it in manifests.items() if it.kind == "training"]
        self._min_score, self._too_low = min_score, f"without a score of {min_score or 0:g}"

    def write_chats(self, path: Path) -> None:
        """Write a JSON line for each episode, or several if it has several chats."""
        has_trees = any(row.branched_from for each in self._records for row in read_rows(each))
        with atomic_write(path) as draft, draft.open("w", encoding="ascii") as file:
            for row, written in self._rows_in_trees():
                scores = map(row.rewards.get, row.game["trained"]) if row.game else [row.reward]
                if not (scored := [each for each in scores if self._is_enough(each)]):
                    self.counts[self._too_low] += 1
                elif None in scored or row.outcome not in FINISHED:
                    self.counts["failed or with no reward"] += 1
                elif not row.messages:
                    self.counts[_NO_PROMPTS] += 1
                elif chats := list(self._new_chats(row, written if has_trees else None)):
                    for chat, offered in chats:
                        # As text, since Arrow would merge all the tools' fields into one schema.
                        tools = json.dumps(offered, ensure_ascii=False) if offered else None
                        line = {"messages": chat, "tools": tools}
                        print(json.dumps(line | _split(chat) if has_trees else line), file=file)
                    self.counts["written"] += 1
                else:
                    self.counts["with no valid turn"] += 1
            self._require_some()

    def write_parquet(self, path: Path) -> None:
        """Write a table with one row for each episode. Nested values are JSON text."""
        try:
            import pyarrow as pa
            import pyarrow.parquet as pq
        except ImportError:
            raise UsageError(
                "Parquet needs pyarrow; in the clone, run pip install '.[data]'"
            ) from None
        cells = itertools.chain(*self._cells.values())
        metrics = dict.fromkeys(name for each in cells for name in each.settings.get("metrics", ()))
        schema = pa.schema(
            [(name, pa.string()) for name in _TEXTS]
            + [(name, pa.int64()) for name in (*_COUNTS, *_TOKENS)]
            + [(name, pa.float64()) for name in (*_NUMBERS, *map(_metric, metrics))]
            + [("redrawn", pa.bool_())]
            + [(name, pa.large_string()) for name in ("params", *_AS_JSON)]
        )
        lines = self._lines()
        with atomic_write(path) as draft, pq.ParquetWriter(draft, schema) as writer:
            while batch := list(itertools.islice(lines, _BATCH)):
                writer.write_table(pa.Table.from_pylist(batch, schema))
                self.counts["written"] += len(batch)
            self._require_some()

    def _rows(self) -> Iterator[tuple[Path, Cell, Row]]:
        for directory, listed in self._cells.items():
            cells = {cell.id: cell for cell in listed}
            for row in read_rows(directory):
                if row.cell in cells:
                    yield directory, cells[row.cell], row

    def _is_enough(self, score: float | None) -> bool:
        return self._min_score is None or reaches(score, self._min_score)

    def _lines(self) -> Iterator[dict[str, Any]]:
        for directory, cell, row in self._rows():
            if self._is_enough(row.reward):
                yield _columns(directory, cell, row)
            else:
                self.counts[self._too_low] += 1

    def _rows_in_trees(self) -> Iterator[tuple[Row, "_WrittenSteps"]]:
        """Yield each row, with what has been written of its group. A group's rows are adjacent."""
        groups = itertools.groupby(self._rows(), lambda it: (it[0], it[1].id, it[2].task_index))
        for _, members in groups:
            written = _WrittenSteps()
            for _, _, row in members:
                written.forks[row.sample] = row.branched_from
                yield row, written

    def _new_chats(self, row: Row, written: "_WrittenSteps | None") -> Iterator[_Chat]:
        """Yield the chats of each trained player who scored enough, or of the episode's one."""
        episode = to_episode(row)
        for view in (each for each in trained_views(episode) if self._is_enough(each.reward)):
            if written is None:
                yield from _chats_with_tools(view, None)
            else:
                step = written.first_new_step(episode, view.player)
                own = sum(each.player == view.player for each in episode.steps[:step])
                if chats := list(_chats_with_tools(view, step if view.player is None else own)):
                    written.add(episode, view.player)
                yield from chats

    def _require_some(self) -> None:
        if self.counts["written"]:
            return
        if self.counts[_NO_PROMPTS]:
            raise UsageError(
                "these episodes hold no prompts: a function played them, or a release that did not "
                "store its messages. Play them again with --model, or use --format parquet"
            )
        why = ", ".join(f"{count:,} {name}" for name, count in self.counts.items() if count)
        advice = "lower --min-score" if self._min_score is not None else "play some first"
        raise UsageError(f"there is no episode to export ({why or 'none is stored'}); {advice}")


class _WrittenSteps:
    """The steps of one tree that have been written to train on.

    The stored `trained_from` would not do, since the leaf that it relies on may be left out.
    """

    def __init__(self) -> None:
        self.forks: dict[int, tuple[int, int] | None] = {}
        self._ends: Counter[tuple[int, str | None]] = Counter()
        """By sample and player, the step before which its path has been written."""

    def first_new_step(self, episode: Episode, player: str | None) -> int:
        return max(min(end, self._ends[sample, player]) for sample, end in self._path(episode))

    def add(self, episode: Episode, player: str | None) -> None:
        for sample, end in self._path(episode):
            self._ends[sample, player] = max(self._ends[sample, player], end)

    def _path(self, episode: Episode) -> Iterator[tuple[int, int]]:
        """Yield the leaf and each one that it comes from, with how many steps they share."""
        fork, seen = (episode.sample, len(episode.steps)), set[int]()
        while fork[0] not in seen:
            yield fork
            seen.add(fork[0])
            fork = self.forks.get(fork[0]) or fork


def _split(chat: list[Message]) -> dict[str, list[Message]]:
    """Split a chat at its first reply to train on. TRL ignores `weight`, but skips a prompt."""
    at = next(i for i, it in enumerate(chat) if it["role"] == "assistant" and it.get("weight", 1))
    return {"prompt": chat[:at], "completion": chat[at:]}


def _chats_with_tools(episode: Episode, start: int | None) -> Iterator[_Chat]:
    """Yield each chat with its tools. In a tree, only the turns from the step `start` are new."""
    yield from ((chat, episode.tools) for chat in _chats(episode, start))
    by_chat: defaultdict[int, list[Turn]] = defaultdict(list)
    whole = (each for each in episode.turns if not each.error and each.finish_reason not in _CUT)
    for call in place_calls(whole):
        by_chat[call.chat].append(call.turn)
    for *earlier, last in by_chat.values():
        messages = [*map(_as_context, last.messages), _reply(last, {})]
        for turn in earlier:  # the chat's own replies, with any reasoning that the agent dropped
            messages[len(turn.messages)] = _reply(turn, messages[len(turn.messages)])
        yield list(map(_as_data, messages)), last.tools


def _as_context(message: Message) -> Message:
    """Return a message that is not to be trained on, marked as OpenAI's fine-tuning format does."""
    return without_empty_fields(message) | ({"weight": 0} if message["role"] == "assistant" else {})


def _chats(episode: Episode, start: int | None) -> Iterator[list[Message]]:
    """Yield the episode's chats, without unplayable replies and the messages about them."""
    reasons = tuple(retry_reason(each) for each in episode.turns if each.error)
    played = (
        replace(turn, messages=_without_retries(turn.messages, reasons))
        for turn, was_played in turns_of(episode)
        if was_played and turn.messages and not (turn.error or turn.by_harness)
    )
    chat: list[Message] = []
    for (turn, new_messages), (_, following) in itertools.pairwise(
        [*with_new_messages(played), (Turn(), None)]
    ):
        context = turn.messages if new_messages is None else new_messages[1:]
        chat += map(_as_data, context if start is None else map(_as_context, context))
        is_new = turn.step >= (start or 0)
        reply = _reply(turn, following[0] if following else {})
        chat.append(_as_data(reply if is_new else _as_context(reply)))
        if following is None:
            if is_new:
                yield chat
            chat = []


def _without_retries(messages: Sequence[Message], reasons: tuple[str, ...]) -> list[Message]:
    kept: list[Message] = []
    for each in messages:
        if kept and isinstance(text := each.get("content"), str) and text.endswith(reasons):
            kept.pop()
        else:
            kept.append(each)
    return kept


def _reply(turn: Turn, as_sent_back: Message) -> Message:
    """Return a turn as a message. The copy that was sent back has the ids of its tool calls."""
    calls = as_sent_back.get("tool_calls") or [{"type": "function", **e} for e in turn.tool_calls]
    is_in_text = split_reasoning(turn.text)[0]
    more = {"reasoning_content": None if is_in_text else turn.reasoning, "tool_calls": calls}
    text = turn.text + turn.extra.get(STOP_SEQUENCE, "")  # which the model wrote too
    return {"role": "assistant", "content": text, **{k: v for k, v in more.items() if v}}


def _as_data(message: Message) -> Message:
    """Parse a message's tool arguments: chat templates take an object, and servers take text."""
    with suppress(ValueError, LookupError, TypeError):
        return {**message, "tool_calls": list(map(with_parsed_arguments, message["tool_calls"]))}
    return message


def _columns(directory: Path, cell: Cell, row: Row) -> dict[str, Any]:
    fields = {**vars(row), "directory": str(directory), "env": cell.env, "policy": cell.policy}
    fields |= {"length": len(row.steps), **row.model_dump(include={"judges"})}
    fields["weight"] = 1.0 if row.weight is None else row.weight
    fields["trained_from"] = row.trained_from or 0
    return {
        **fields,
        **{k: fields[k] and fields[k].encode(errors="backslashreplace").decode() for k in _TEXTS},
        **{f"{name}_tokens": count for name, count in row.tokens or ()},
        **{_metric(name): value for name, value in row.metrics.items()},
        **{name: json.dumps(fields[name]) for name in _AS_JSON},
        "params": json.dumps(cell.params),
    }


def _metric(name: str) -> str:
    return f"metrics.{name}"
