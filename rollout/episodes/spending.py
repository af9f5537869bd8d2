"""Counts the dollars that a job spends, and holds it to `max_cost`."""

import asyncio
import math
from collections.abc import Callable, Iterable
from contextvars import ContextVar, Token
from dataclasses import dataclass, field
from time import monotonic
from typing import Self

from rollout_transports.errors import UsageError, how_to_set

from ..options import ServerOptions

POLL = 0.02  # seconds; no event would do, as a scorer may call a judge from a loop of its own
_ROUNDING = 1 + 1e-9
_WAIT_FOR_FIRST_COST = 10.0  # seconds

current_charges: ContextVar["Charges | None"] = ContextVar("current_charges", default=None)


@dataclass(eq=False)
class Spending:
    """The dollars that all the models and judges of a job have `spent`, and their `limit`."""

    limit: float = math.inf
    spent: float = 0.0
    save: Callable[[float], None] | None = None
    """Called with what would count as spent if the process were killed now."""
    lacks_usage: bool = False
    """Whether a priced model has answered without saying how many tokens it used."""
    admissions: list["Admission"] = field(default_factory=list)
    queue: asyncio.Lock = field(default_factory=asyncio.Lock)
    """Episodes wait here for money, so that they start in their order."""
    open_requests: int = 0
    _reserved: float = 0.0
    """The likely cost of the `open_requests`."""

    @property
    def is_bounded(self) -> bool:
        return self.limit < math.inf

    @property
    def left(self) -> float:
        return self.limit * _ROUNDING - self.spent

    @property
    def total(self) -> float | None:
        """`spent` as a result shows it."""
        return round(self.spent, 10) or None

    def bound_by(self, options: ServerOptions) -> None:
        self.limit = min(self.limit, options.max_cost or math.inf)

    def must_see(self, policy: object) -> bool:
        """Return whether the policy must play in this process, so that the limit can hold it."""
        return self.is_bounded and any(each.price for each in _options_of([policy]))

    def charge(self, dollars: float) -> None:
        self.spent += dollars
        if self.save:
            self.save(self.spent + self._reserved)

    def try_to_reserve(self, likely: float) -> bool:
        """Set aside a request's likely cost, or return `False` if it must wait for the others.

        Raises `UsageError` if the money that is left will not pay for it.
        """
        if self.lacks_usage:
            raise UsageError(
                "the model server did not say how many tokens it used, so the cost cannot be "
                f"bounded; have it report usage, or leave out {how_to_set('max_cost', 'max_cost=')}"
            )
        # Several may each cost more than is likely, so twice as much is kept for them.
        if self.open_requests and 2 * (self._reserved + likely) > self.left:
            return False
        if self.spent >= self.limit or likely > self.left:
            raise self.too_little_for(
                "another request. Episodes in play were stopped, so the mean so far may favour "
                "short ones"
            )
        self.open_requests += 1
        self._reserved += likely
        if self.save:
            self.save(self.spent + self._reserved)
        return True

    def release(self, likely: float) -> None:
        self.open_requests -= 1
        self._reserved = self._reserved - likely if self.open_requests else 0.0

    def detach(self) -> None:
        """Stop saving, and forget the open requests. A fork would never see them end."""
        self.save, self.open_requests, self._reserved = None, 0, 0.0

    def too_little_for(self, what: str) -> UsageError:
        return UsageError(
            f"${self.spent:,.6g} of the ${self.limit:,.6g} allowed is spent, which leaves too "
            f"little for {what}. To go on, run it again on the same directory with a higher "
            + how_to_set("max_cost", "max_cost=")
        )


class Admission:
    """Learns what one policy's episodes cost, and starts only as many as the money will finish.

    `users` are the policy and the scorers. Any `max_cost` of theirs lowers the job's limit.
    """

    def __init__(self, spending: Spending, users: Iterable[object]) -> None:
        self.spending = spending
        spending.admissions.append(self)
        for each in (options := _options_of(users)):
            spending.bound_by(each)
        self.has_price = any(each.price for each in options)
        self.in_play, self.spent_in_play = 0, 0.0
        self.highest_cost = 0.0
        self._ended, self._total_cost = 0, 0.0

    def note_ended(self, dollars: float) -> None:
        """Learn from the cost of an episode that was played to its end."""
        self._ended += 1
        self._total_cost += dollars
        self.highest_cost = max(self.highest_cost, dollars)

    async def admit(self) -> "Charges":
        """Wait until the money would finish the episodes in play and one more.

        Raises `UsageError` if none is in play, and the money would not pay for an average one.
        """
        spending = self.spending
        if spending.is_bounded:
            async with spending.queue:
                began = monotonic()
                while any(each.in_play for each in spending.admissions):
                    if self._has_room(waited=monotonic() - began):
                        return Charges(self)
                    await asyncio.sleep(POLL)
            if spending.spent >= spending.limit or self._total_cost > spending.left * self._ended:
                raise spending.too_little_for("another episode")
        return Charges(self)

    def _has_room(self, waited: float) -> bool:
        spending = self.spending
        if self.in_play and not (self._ended or self.highest_cost):
            # Nothing is known of what one costs. But those in play may hang before they spend.
            return waited > _WAIT_FOR_FIRST_COST and not spending.open_requests
        needed = sum(it.in_play * it._allowance() - it.spent_in_play for it in spending.admissions)
        return needed + self._allowance() <= spending.left

    def _allowance(self) -> float:
        """Return the dollars to keep for an episode, which is a multiple of the highest cost.

        That is 100 while no episode has ended, 13 after the first, and under 2 after four.
        """
        return self.highest_cost * (1 + 99 / (1 + self._ended) ** 3)


@dataclass(eq=False, slots=True)
class Charges:
    """The dollars charged to one episode. Inside `with`, it is in play and `current_charges`."""

    admission: Admission
    dollars: float = 0.0
    _outer: Token["Charges | None"] | None = None

    def charge(self, dollars: float) -> None:
        admission = self.admission
        if self._outer:  # a scorer that timed out may still be calling its judge
            self.dollars += dollars
            admission.spent_in_play += dollars
            admission.highest_cost = max(admission.highest_cost, self.dollars)
        admission.spending.charge(dollars)

    def __enter__(self) -> Self:
        self.admission.in_play += 1
        self._outer = current_charges.set(self)
        return self

    def __exit__(self, *exc_info: object) -> None:
        assert self._outer is not None
        self.admission.in_play -= 1
        self.admission.spent_in_play -= self.dollars
        current_charges.reset(self._outer)
        self._outer = None

    def __reduce__(self) -> tuple[type[None], tuple[()]]:
        return type(None), ()  # a copy of an episode is no part of the job


def _options_of(users: Iterable[object]) -> list[ServerOptions]:
    """Return the options of each model among the users, and among the `policies` of `Players`."""
    users = list(users)
    for held in [getattr(each, "policies", None) for each in users]:
        users += held.values() if isinstance(held, dict) else ()
    found = (getattr(each, "options", None) for each in users)
    return [each for each in found if isinstance(each, ServerOptions)]
