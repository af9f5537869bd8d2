"""Keeps forks of the base template ready, so that a new episode does not wait for one."""

import socket
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from selectors import EVENT_READ, BaseSelector

from . import control
from .templates import Template


@dataclass(eq=False)
class Spare:
    """A fork that waits for a worker on its channel. Its pid is unknown until it reports that."""

    template: Template | None
    """What it is a fork of, or `None` once it has been told to end."""
    channel: socket.socket
    pid: int | None = None


class Spares:
    """Holds the spares. `clean_up` is called with the pid of each that goes unused."""

    def __init__(self, selector: BaseSelector, clean_up: Callable[[int], None]) -> None:
        self.waiting: list[Spare] = []
        self._selector, self._clean_up = selector, clean_up

    def take(self, template: Template) -> Spare:
        """Return the oldest spare, or a new one. Its channel is still in the selector.

        Raises `OSError` if there is no room for a channel.
        """
        for each in list(self.waiting):
            self._read(each)  # it may just have died
        usable = (each for each in self.waiting if each.template is template)
        self.waiting.remove(spare := next(usable, None) or self._add(template))
        return spare

    def refill(self, template: Template, count: int) -> None:
        """Have `count` spares, all of this template."""
        self.keep(template, count)
        with suppress(OSError):
            while sum(each.template is template for each in self.waiting) < count:
                self._add(template)

    def keep(self, template: Template | None, count: int) -> None:
        """End all but `count` spares of this template."""
        kept = [each for each in self.waiting if each.template is template][:count]
        for each in self.waiting:
            if each not in kept:
                each.template = None
                with suppress(OSError):
                    each.channel.shutdown(socket.SHUT_WR)

    def _add(self, template: Template) -> Spare:
        ours, theirs = control.new_channel()
        with theirs:
            control.send(template.channel, [theirs.fileno()], fork=True)
        self.waiting.append(spare := Spare(template, ours))
        self._selector.register(ours, EVENT_READ, partial(self._read, spare))
        return spare

    def _read(self, spare: Spare) -> None:
        with suppress(BlockingIOError):
            while _has_data(spare.channel):
                if message := control.receive(spare.channel):
                    spare.pid = message["pid"]
            self.waiting.remove(spare)
            self._selector.unregister(spare.channel)
            spare.channel.close()
            if spare.pid is not None:
                self._clean_up(spare.pid)


def _has_data(channel: socket.socket) -> bool:
    """Return false once the channel has closed. Raises `BlockingIOError` if it is only empty."""
    with suppress(ConnectionError):
        return bool(channel.recv(1, socket.MSG_PEEK))
    return False
