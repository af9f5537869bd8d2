"""A process below the master: it prepares its env, and then is a template or serves a client."""

import os
import select
import socket
from contextlib import suppress
from typing import Literal, NamedTuple

from rollout_envs.frames import SERVER_ERROR, rpc_error
from rollout_transports import hosting
from rollout_transports.errors import AuthFailed, RolloutError
from rollout_transports.messages import encode

from . import control, memory, orphans, parcels, tracebacks
from .acceptor import http_reply
from .app_sockets import serve_socket
from .connection import text_frame
from .forking import flush_output, fork_child, fork_clone, name_process
from .preparation import Start
from .replies import parse, write, write_error
from .session import Session
from .status import ENDING
from .worker import Duty, Worker

_REAP_EVERY_MS = 20


class Order(NamedTuple):
    """A client for this process to serve."""

    worker: Worker
    link: socket.socket
    line: socket.socket
    needs_layer: bool = True


def live(order: Order, start: Start) -> None:
    """Run in a new fork of the master. It returns in every process that comes of that."""
    while True:
        worker, link, line, needs_layer = order
        resident = memory.resident()
        try:
            if needs_layer:
                start.imported.disk.add_layer()
            future = _prepare(order, start)
        except Exception as error:
            return _refuse(order, start, error)
        if future == "serve":
            break
        if future == "leave":
            start.board.turns[worker.seat] = ENDING
            control.send(line, hands_over=True)
            return
        link.close()
        name_process("env-template")
        control.send(line, stays=True, per_client=start.env and start.env.is_per_client)
        order = _serve_as_template(line, start, is_base=worker.duty is not Duty.DEAL)
    if worker.is_session:
        session = Session(worker, line, start, resident)  # in a clone, it alone holds the line
        session.run(link)
    else:
        control.send(line, ready=True)
        _answer_request(order, start)
    orphans.kill_children()  # now, since the master kills this process once its line closes
    start.imported.disk.leave()


def _prepare(order: Order, start: Start) -> Literal["serve", "stay", "leave"]:
    """Do its duty, and say whether it serves the client, stays as a template, or gives way."""
    worker, ours = order.worker, [order.link.fileno(), order.line.fileno()]
    reset = worker.handover and worker.handover.reset
    if reset and worker.duty is Duty.IMPORT:
        return "stay" if start.import_ahead(worker, reset, ours) else "leave"
    if reset and worker.duty is Duty.TRIAL:
        start.try_out(worker, reset)
        if start.board.counts(reset.kind) and not reset.earlier:
            return "leave"  # the master will deal it
    needs_env = worker.is_session or worker.duty or start.env
    return "stay" if needs_env and start.prepare(worker, ours) else "serve"


def _serve_as_template(line: socket.socket, start: Start, *, is_base: bool) -> Order:
    """Fork for each order, and return it in the fork. A dealer is told to take some itself."""
    orphans.adopt(not is_base)  # what the base's forks leave behind is for the master to kill
    poll = select.poll()
    poll.register(line, select.POLLIN)
    while True:
        with suppress(ChildProcessError):
            while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                control.send(line, ended=ended[0], code=os.waitstatus_to_exitcode(ended[1]))
        if not poll.poll(_REAP_EVERY_MS if is_base else None):
            continue
        if (message := control.receive(line)) is None:
            flush_output()
            os._exit(0)
        if "order" not in message:  # it was for the session that this process began as
            for each in message["descriptors"]:
                os.close(each)
            continue
        parcel, *sockets = message["descriptors"]
        worker, (link, *own) = parcels.unpack(parcel), map(control.as_socket, sockets)
        if not own:
            name_process("env-episode")
            return Order(worker, link, line, needs_layer=False)
        if _fork(own[0], start, is_base=is_base):
            line.close()
            start.loop.in_clone()
            return Order(worker, link, own[0], needs_layer=is_base)
        link.close()
        own[0].close()


def _fork(line: socket.socket, start: Start, *, is_base: bool) -> bool:
    """A dealer's files go on changing, so its fork copies them."""
    try:
        with start.imported.generators.cloning():
            return fork_child(line) if is_base else fork_clone(line, start.imported.disk)
    except (OSError, RolloutError) as error:  # the master sees the line close
        tracebacks.show(error)
        return False


def _answer_request(order: Order, start: Start) -> None:
    """Answer one HTTP request that concerns no session, or serve a socket of the app's own."""
    worker = order.worker
    assert worker.request is not None

    def note_ending() -> None:
        start.board.turns[worker.seat] = ENDING

    try:
        if start.env is None:
            start.imported.generators.begin()
        source = start.imported.source()
        if worker.is_app_socket:
            app = source.describer(start.loop, worker.caller, start.env)
            serve_socket(order.link, worker.request, app, note_ending)
        else:
            response = source.answer(worker.request, start.loop, worker.caller, start.env)
            with suppress(OSError):
                order.link.sendall(http_reply(response.status, response.body, response.headers))
    except Exception as error:
        return _refuse(order, start, error)
    note_ending()
    start.loop.close()


def _refuse(order: Order, start: Start, cause: Exception) -> None:
    """Tell the client that there is no env for it."""
    worker, why, refused = order.worker, tracebacks.report(cause), isinstance(cause, AuthFailed)
    if worker.request is None:
        reply = text_frame(write_error(hosting.UNAUTHORIZED if refused else "FACTORY_ERROR", why))
    elif worker.is_session:
        call = parse(worker.request.body or b"") or {}
        error = rpc_error(call, SERVER_ERROR, why, factory_name="")
        reply = http_reply(401 if refused else 200, write(error))
    else:
        reply = http_reply(500, encode({"detail": why}))
    start.board.turns[worker.seat] = ENDING
    with suppress(OSError):
        order.link.sendall(reply)
