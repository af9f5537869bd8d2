"""Counts the dollars that a job spends, and holds it to `max_cost`."""

import asyncio
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field

from rollout_transports.errors import how_to_set

from .policy import CannotPlay

POLL = 0.02  # seconds; no event would do, as a scorer may call a judge from a loop of its own
NEEDS_A_PRICE = "max_cost needs to know what tokens cost; give the model or a judge a price"
_ROUNDING = 1 + 1e-9


@dataclass(eq=False)
class Spending:
    """The dollars that all the models and judges of a job have `spent`, and their `limit`."""

    limit: float | None = None
    spent: float = 0.0
    on_charge: Callable[[float], None] | None = None
    """Called with the new total after each charge."""
    is_blind: bool = False
    """Whether a priced model has answered without saying how many tokens it used."""
    _held: dict[object, float] = field(default_factory=dict)
    _accounts: list["Account"] = field(default_factory=list)
    _queue: asyncio.Lock = field(default_factory=asyncio.Lock)

    def charge(self, dollars: float) -> None:
        self.spent += dollars
        if dollars and self.on_charge:
            self.on_charge(self.spent)

    def try_to_hold(self, request: object, likely: float | None) -> bool:
        """Set aside a request's likely cost, or return `False` if it must wait for the others.

        A request whose cost cannot be guessed yet goes alone. Raises `CannotPlay` if the money
        that is left will not pay for it.
        """
        if self.limit is None:
            return True
        if self.is_blind:
            raise CannotPlay(
                "the model server did not say how many tokens it used, so the cost cannot be "
                f"bounded; have it report usage, or leave out {_setting()}"
            )
        left = self.limit * _ROUNDING - self.spent
        if self._held and (likely is None or sum(self._held.values()) + likely > left):
            return False
        if self.spent >= self.limit or (likely or 0) > left:
            raise self._stop(cut=True)
        self._held[request] = left if likely is None else likely
        return True

    def release(self, request: object) -> None:
        self._held.pop(request, None)

    def open_account(self) -> "Account":
        self._accounts.append(account := Account(self))
        return account

    async def _admit(self, account: "Account") -> None:
        """Wait until the money would finish the episodes in play and one more, or raise."""
        assert self.limit is not None
        async with self._queue:
            while any(each.in_play for each in self._accounts):
                left = self.limit * _ROUNDING - self.spent
                needed = sum(each.needed() for each in self._accounts) + account.allowance()
                if needed <= left:
                    return
                await asyncio.sleep(POLL)
            mean = account.total / (account.ended or 1)
            if self.spent >= self.limit or self.spent + mean > self.limit * _ROUNDING:
                raise self._stop(cut=False)

    def _stop(self, *, cut: bool) -> CannotPlay:
        dropped = (
            " Unfinished episodes were dropped, so the mean so far may favour short ones." * cut
        )
        return CannotPlay(
            f"${self.spent:,.6g} of the ${self.limit:,.6g} allowed is spent, and the rest will not "
            f"pay for another {'request' if cut else 'episode'}.{dropped} To go on, run it again "
            f"on the same directory with a higher {_setting()}"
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

    def note_ended(self, dollars: float) -> None:
        """Learn from an episode that was played to its end."""
        self.ended, self.total = self.ended + 1, self.total + dollars
        self.dearest = max(self.dearest, dollars)

    def allowance(self) -> float:
        """Return the dollars to keep for an episode, with a wide margin until a few have ended."""
        if not (self.ended or self.dearest):
            return float("inf") if self.in_play else 0.0
        return self.dearest * (1 + 99 / (1 + self.ended) ** 3)

    def needed(self) -> float:
        return self.in_play * self.allowance() - self.spent_in_play if self.dearest else 0.0

    @asynccontextmanager
    async def admitted(self) -> AsyncIterator["Tab"]:
        """Wait for the money for one more episode. What the block spends goes on its tab."""
        if self.spending.limit is not None:
            await self.spending._admit(self)
        self.in_play += 1
        tab = Tab(self)
        try:
            with tab.current():
                yield tab
        finally:
            self.in_play -= 1
            self.spent_in_play -= tab.dollars


@dataclass(eq=False)
class Tab:
    """The dollars that one episode has been charged so far."""

    account: Account
    dollars: float = 0.0

    def charge(self, dollars: float) -> None:
        account = self.account
        self.dollars += dollars
        account.spent_in_play += dollars
        account.dearest = max(account.dearest, self.dollars)
        account.spending.charge(dollars)

    def __reduce__(self) -> tuple[type[None], tuple[()]]:
        return type(None), ()  # a copy of an episode is no part of the job

    @contextmanager
    def current(self) -> Iterator[None]:
        before = current_tab.set(self)
        try:
            yield
        finally:
            current_tab.reset(before)


current_tab = ContextVar[Tab | None]("current_tab", default=None)


def _setting() -> str:
    return how_to_set("max_cost", "max_cost=")
