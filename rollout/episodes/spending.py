"""Counts the dollars that a job spends, and holds it to `max_cost`."""

import asyncio
import math
from collections.abc import Callable, Iterable
from contextvars import ContextVar, Token
from dataclasses import dataclass, field
from typing import Self

from rollout_transports.errors import UsageError, how_to_set

from ..options import ServerOptions

POLL = 0.02  # seconds; no event would do, as a scorer may call a judge from a loop of its own
_ROUNDING = 1 + 1e-9

current_tab: ContextVar["Tab | None"] = ContextVar("current_tab", default=None)


@dataclass(eq=False)
class Spending:
    """The dollars that all the models and judges of a job have `spent`, and their `limit`."""

    limit: float = math.inf
    spent: float = 0.0
    on_charge: Callable[[float], None] | None = None
    """Called with the new total after each charge."""
    is_blind: bool = False
    """Whether a priced model has answered without saying how many tokens it used."""
    accounts: list["Account"] = field(default_factory=list)
    queue: asyncio.Lock = field(default_factory=asyncio.Lock)
    """Episodes wait here for money, so that they start in their order."""
    _held: dict[object, float] = field(default_factory=dict)

    @property
    def is_bounded(self) -> bool:
        return self.limit < math.inf

    @property
    def left(self) -> float:
        return self.limit * _ROUNDING - self.spent

    def bound_by(self, users: Iterable[object]) -> None:
        """Lower the limit to the `max_cost` of any of these policies and scorers that has one."""
        for each in users:
            if options := _options_of(each):
                self.limit = min(self.limit, options.max_cost or math.inf)

    def must_see(self, policy: object) -> bool:
        """Return whether the policy must play in this process, so that the limit can hold it."""
        options = _options_of(policy)
        return self.is_bounded and bool(options and options.price)

    def charge(self, dollars: float) -> None:
        self.spent += dollars
        if dollars and self.on_charge:
            self.on_charge(self.spent)

    def try_to_hold(self, request: object, likely: float) -> bool:
        """Set aside a request's likely cost, or return `False` if it must wait for the others.

        Raises `UsageError` if the money that is left will not pay for it.
        """
        if self.is_blind:
            raise UsageError(
                "the model server did not say how many tokens it used, so the cost cannot be "
                f"bounded; have it report usage, or leave out {how_to_set('max_cost', 'max_cost=')}"
            )
        # Several may each cost more than is likely, so twice as much is kept for them.
        if self._held and 2 * (sum(self._held.values()) + likely) > self.left:
            return False
        if self.spent >= self.limit or likely > self.left:
            raise self.stop(
                "another request. Episodes in play were dropped, so the mean so far may favour "
                "short ones"
            )
        self._held[request] = likely
        return True

    def release(self, request: object) -> None:
        self._held.pop(request, None)

    def forget_requests(self) -> None:
        """Stop waiting for the requests in flight, which a fork will never see end."""
        self._held.clear()

    def stop(self, what: str) -> UsageError:
        return UsageError(
            f"${self.spent:,.6g} of the ${self.limit:,.6g} allowed is spent, which leaves too "
            f"little for {what}. To go on, run it again on the same directory with a higher "
            + how_to_set("max_cost", "max_cost=")
        )


@dataclass(eq=False)
class Account:
    """What the episodes of one policy cost, which decides how many of them may be in play."""

    spending: Spending
    in_play: int = 0
    spent_in_play: float = 0.0
    ended: int = 0
    total: float = 0.0
    dearest: float = 0.0

    def __post_init__(self) -> None:
        self.spending.accounts.append(self)

    def note_ended(self, dollars: float) -> None:
        """Learn from the cost of an episode that was played to its end."""
        self.ended, self.total = self.ended + 1, self.total + dollars
        self.dearest = max(self.dearest, dollars)

    async def admit(self) -> "Tab":
        """Wait until the money would finish the episodes in play and one more, and return its tab.

        Raises `UsageError` if none is in play, and the money would not pay for an average one.
        """
        spending = self.spending
        if spending.is_bounded:
            async with spending.queue:
                while any(each.in_play for each in spending.accounts):
                    if self._has_room():
                        return Tab(self)
                    await asyncio.sleep(POLL)
            if spending.spent >= spending.limit or self.total > spending.left * self.ended:
                raise spending.stop("another episode")
        return Tab(self)

    def _has_room(self) -> bool:
        if self.in_play and not (self.ended or self.dearest):
            return False  # nothing is known yet of what one costs
        accounts = self.spending.accounts
        needed = sum(it.in_play * it._allowance() - it.spent_in_play for it in accounts)
        return needed + self._allowance() <= self.spending.left

    def _allowance(self) -> float:
        """Return the dollars to keep for an episode, with a wide margin until a few have ended."""
        return self.dearest * (1 + 99 / (1 + self.ended) ** 3)


@dataclass(eq=False)
class Tab:
    """The dollars charged to one episode. It is the `current_tab`, and in play, inside `with`."""

    account: Account
    dollars: float = 0.0
    _outer: Token["Tab | None"] | None = None

    def charge(self, dollars: float) -> None:
        account = self.account
        if self._outer:  # a scorer that timed out may still be calling its judge
            self.dollars += dollars
            account.spent_in_play += dollars
            account.dearest = max(account.dearest, self.dollars)
        account.spending.charge(dollars)

    def __enter__(self) -> Self:
        self.account.in_play += 1
        self._outer = current_tab.set(self)
        return self

    def __exit__(self, *exc_info: object) -> None:
        assert self._outer is not None
        self.account.in_play -= 1
        self.account.spent_in_play -= self.dollars
        current_tab.reset(self._outer)
        self._outer = None

    def __reduce__(self) -> tuple[type[None], tuple[()]]:
        return type(None), ()  # a copy of an episode is no part of the job


def _options_of(user: object) -> ServerOptions | None:
    options = user if isinstance(user, ServerOptions) else getattr(user, "options", None)
    return options if isinstance(options, ServerOptions) else None
