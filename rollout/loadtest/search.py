"""The order in which a capacity search tries its levels."""


class Search:
    """Picks the `next` number of sessions: it doubles until a level fails, and then bisects."""

    def __init__(self, start: int, ceiling: int) -> None:
        self.best = 0
        self.next: int | None = min(start, ceiling)
        self._ceiling = ceiling
        self._failed_at: int | None = None
        self._hints: list[int] | None = None

    def record(self, passed: bool, *, slots: int | None = None) -> None:
        """Record how the `next` level went, and pick another, or `None` when the search is over.

        `slots` is how many sessions were held while others were refused, which is tried first.
        """
        assert self.next is not None
        if passed:
            self.best = self.next
        else:
            self._failed_at = self.next
        if slots is not None and self._hints is None:
            self._hints = [slots, slots + 1]
        if self._failed_at is None:
            self.next = min(2 * self.best, self._ceiling) if self.best < self._ceiling else None
        else:
            guesses = [*(self._hints or []), (self.best + self._failed_at) // 2]
            self.next = next((each for each in guesses if self.best < each < self._failed_at), None)
