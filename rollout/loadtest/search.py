"""The order in which a capacity search tries its levels."""


class Search:
    """Doubles until a level fails, then bisects between the best pass and the least failure."""

    def __init__(self, start: int, ceiling: int) -> None:
        self.best = 0
        self.next: int | None = min(start, ceiling)
        self._ceiling = ceiling
        self._failure: int | None = None
        self._hints: list[int] | None = None

    def record(self, passed: bool, *, slots: int | None = None) -> None:
        """`slots` is how many sessions were held while others were refused: the likely answer."""
        assert self.next is not None
        if passed:
            self.best = self.next
        else:
            self._failure = self.next
        if slots is not None and self._hints is None:
            self._hints = [slots, slots + 1]
        if self._failure is None:
            self.next = min(2 * self.best, self._ceiling) if self.best < self._ceiling else None
        else:
            guesses = [*(self._hints or []), (self.best + self._failure) // 2]
            self.next = next((each for each in guesses if self.best < each < self._failure), None)
