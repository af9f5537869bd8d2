"""Counts the requests, tokens and dollars that a model uses, and bounds them."""

import asyncio
import json
import math
from collections.abc import AsyncIterator, Iterator, Mapping
from contextlib import asynccontextmanager, contextmanager
from dataclasses import dataclass, field
from time import monotonic
from typing import Self

from rollout_transports.errors import LinkLost, ProtocolError, StepTimeout, UsageError, how_to_set

from ..episodes.episode import Episode, Turn, add_counts, add_up_cost
from ..episodes.policy import CannotPlay, timeout_suspended
from ..episodes.spending import POLL, Spending, current_charges
from ..episodes.timing import Latency, waiting
from ..options import ServerOptions

_CHARACTERS_PER_TOKEN = 4  # for a server that reports no usage


class ContextFull(ProtocolError):
    """The conversation has outgrown the model's context."""


def token_counts(turn: Turn) -> tuple[int, int]:
    """Return how many tokens a turn's prompt and completion have, or else an estimate."""
    if turn.prompt_ids is not None and turn.completion_ids is not None:
        return len(turn.prompt_ids), len(turn.completion_ids)
    if turn.usage and turn.usage["prompt"]:
        return turn.usage["prompt"], turn.usage["completion"]
    sent, written = json.dumps(turn.messages), f"{turn.text}{turn.reasoning or ''}{turn.tool_calls}"
    return len(sent) // _CHARACTERS_PER_TOKEN, len(written) // _CHARACTERS_PER_TOKEN + 1


def dollars_for(counts: Mapping[str, int], price: Mapping[str, float]) -> float:
    """Return what tokens cost. The cached are among the prompt's, and reasoning is output."""
    cached = min(counts.get("cached", 0), counts["prompt"])
    read = (counts["prompt"] - cached) * price["input"] + cached * price["cached"]
    return (read + counts["completion"] * price["output"]) / 1e6


@dataclass(eq=False)
class RunBudget:
    """The tokens and dollars that all the requests to one model may use, and have used.

    An episode that a job has admitted spends from that job's `Spending`, and not from this one.
    """

    limit: int | None
    spending: Spending = field(default_factory=Spending)
    spent: int = 0
    _most: dict[str, float] = field(default_factory=dict)
    """The longest prompt and completion so far, and the most tokens for a byte of a request."""
    _open: int = 0
    _in_flight: int = 0
    _load_seconds: float = 0.0
    _load_changed: float = 0.0

    @classmethod
    def of(cls, options: ServerOptions) -> Self:
        return cls(getattr(options, "run_tokens", None))

    def share(self, workers: int) -> "RunBudget":
        """Return the part of the tokens that each of so many workers gets."""
        return RunBudget(self.limit and math.ceil(self.limit / workers))

    @asynccontextmanager
    async def request(
        self, episode: Episode, options: ServerOptions, size: int
    ) -> AsyncIterator["Bill"]:
        """Wait until the budget allows a request of `size` bytes. Raises `CannotPlay` if never."""
        if self.limit is not None and self.spent >= self.limit:
            raise CannotPlay(
                f"the budget of {self.limit:,} tokens is spent. Run it again on the same directory "
                "to go on. Unfinished episodes are dropped, so if few ended, lower the concurrency "
                f"or raise {how_to_set('run_tokens', 'run_tokens=')}"
            )
        bill = Bill(self, episode, options.price, size)
        bill.spending.bound_by(options)  # the job cannot see a model that a function calls
        if bill.is_paid and bill.spending.is_bounded and not bill.try_to_reserve():
            with timeout_suspended(), waiting(episode, "budget"):
                while not bill.try_to_reserve():
                    await asyncio.sleep(POLL)
        self._open += 1
        try:
            yield bill
        finally:
            self._open -= 1
            bill.close()

    def _change_load(self, by: int) -> float:
        """Count a request in or out, and return the sum over time of the number in flight."""
        now = monotonic()
        self._load_seconds += self._in_flight * (now - self._load_changed)
        self._in_flight, self._load_changed = self._in_flight + by, now
        return self._load_seconds


class Bill:
    """What one try at a request has used. Its server reports what became of it."""

    def __init__(
        self, budget: RunBudget, episode: Episode, price: Mapping[str, float] | None, size: int
    ) -> None:
        self._budget, self._episode, self._price, self._size = budget, episode, price, size or 1
        self._charges = charges = episode.costs.charges or current_charges.get()
        self.spending = charges.admission.spending if charges else budget.spending
        self.is_paid = bool(price and any(price.values()))
        self.may_be_billed = False
        """Whether the model may have worked on it, so that without counts its cost is unknown."""
        self._reserved: float | None = None
        self._flight: tuple[float, int, float] | None = None
        self._counts: Mapping[str, int] | None = None

    def try_to_reserve(self) -> bool:
        """Return whether it may be sent now. Until the model has replied, one is sent at a time."""
        if self._budget._open and not self._budget._most:
            return False
        try:
            if self.spending.try_to_reserve(likely := self._likely_cost()):
                self._reserved = likely
        except UsageError as error:
            raise CannotPlay(str(error)) from None
        return self._reserved is not None

    @contextmanager
    def in_flight(self, *, is_retry: bool) -> Iterator[None]:
        """Count the request as sent, and time it. The block sends it and waits for the response."""
        budget, episode = self._budget, self._episode
        add_counts(episode.requests, {"sent": 1, "retried": int(is_retry), "rate_limited": 0})
        before, began, load = budget._change_load(1), monotonic(), budget._in_flight
        try:
            with episode.clock.within("request"):
                yield
        except (StepTimeout, LinkLost, asyncio.CancelledError):
            self.may_be_billed = True
            raise
        finally:
            load_seconds, seconds = budget._change_load(-1) - before, monotonic() - began
        self._flight = seconds, load, load_seconds / seconds if seconds else load

    def note_rate_limited(self) -> None:
        self._episode.requests["rate_limited"] += 1

    def note_usage(self, counts: Mapping[str, int] | None) -> None:
        """Count the tokens that a reply reports, even if the rest of it is an error."""
        if counts and (counts["prompt"] or counts["completion"]):
            self._counts = counts
            add_counts(self._episode.usage, counts)
            self._budget.spent += counts["prompt"] + counts["completion"]

    def note_turn(self, turn: Turn, prompt_tokens: int | None = None) -> None:
        """Count a reply that was read. `prompt_tokens` is given if the prompt was sent as ids."""
        if not self._counts and prompt_tokens and turn.completion_ids is not None:
            turn.usage = {"prompt": prompt_tokens, "completion": len(turn.completion_ids)}
            self.note_usage(turn.usage)
        written = token_counts(turn)[1]
        if not self._counts:
            self._budget.spent += self._size // _CHARACTERS_PER_TOKEN + written
            self.spending.lacks_usage |= self.is_paid
        if self._flight:
            self._episode.clock.latencies.append(Latency(*self._flight, written))

    def close(self) -> None:
        """Charge the episode and the job. A bounded job is charged a lost reply's likely cost."""
        costs, price, counts = self._episode.costs, self._price, self._counts
        dollars = dollars_for(counts, price) if price and counts else 0.0
        is_lost = self.is_paid and self.may_be_billed and not counts
        if price is None or is_lost or costs.model is None:
            costs.model = None
        else:
            costs.model += dollars
        add_up_cost(self._episode)
        if self._reserved is not None:
            self.spending.release(self._reserved)
            dollars = self._reserved if is_lost else dollars
        if self.is_paid:
            (self._charges or self.spending).charge(dollars)
        if counts:
            most = self._budget._most
            most["completion"] = max(most.get("completion", 0), counts["completion"])
            most["per_byte"] = max(most.get("per_byte", 0), counts["prompt"] / self._size)
            most["prompt"] = max(most.get("prompt", 0), counts["prompt"])

    def _likely_cost(self) -> float:
        """Return the cost with no cached token and the longest reply so far, if there was one."""
        if not ((most := self._budget._most) and self._price):
            return 0.0
        # An image has many bytes for each token, so size alone could refuse it for ever.
        prompt = round(min(self._size * most["per_byte"], 2 * most["prompt"]))
        return dollars_for({"prompt": prompt, "completion": int(most["completion"])}, self._price)
