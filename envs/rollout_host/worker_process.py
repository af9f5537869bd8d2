"""The life of a forked process: it prepares its env, then serves a client or becomes a template."""

import faulthandler
import os
import select
import socket
from contextlib import suppress
from typing import NamedTuple

from rollout_transports import hosting
from rollout_transports.errors import AuthFailed, RolloutError

from . import control, memory, process_tree, tracebacks
from .app_sockets import serve_socket
from .connection import http_reply
from .forking import flush_output, fork_child, fork_clone, name_process
from .importing import ImportedEnv
from .preparation import EnvProcess
from .replies import refusal_for
from .session import Session
from .status import CLOSING, SharedStatus
from .worker import Setup, Worker

_REAP_EVERY_MS = 20


class _Assignment(NamedTuple):
    """A client for this process to serve."""

    worker: Worker
    link: socket.socket
    channel: socket.socket
    needs_disk_layer: bool = True


def run(
    worker: Worker, channel: socket.socket, imported: ImportedEnv, status: SharedStatus
) -> None:
    """Serve a worker in a new fork of the master.

    If this process becomes a template, the call also returns in each of its forks.
    """
    assert worker.link is not None
    with open(os.devnull, "rb") as nothing:
        os.dup2(nothing.fileno(), 0)
    os.dup2(2, 1)  # the master's stdout is for its address
    faulthandler.enable(2)
    with suppress(AttributeError, OSError):  # so that a request never preempts its client
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    assignment, process = _Assignment(worker, worker.link, channel), EnvProcess(imported, status)
    while True:
        worker, link, channel, needs_disk_layer = assignment
        memory_before = memory.resident()
        try:
            if needs_disk_layer:
                imported.disk.add_layer()
            role = process.prepare(worker, [link.fileno(), channel.fileno()])
        except Exception as error:
            return _refuse(worker, link, status, error)
        if role == "serve":
            break
        if role == "exit":
            status.activity[worker.slot] = CLOSING
            control.send(channel, handed_over=True)
            return
        link.close()
        name_process("env-template")
        per_client = process.env and process.env.is_per_client
        control.send(channel, became_template=True, per_client=per_client)
        is_base = worker.setup is not Setup.MAKE_CHECKPOINT
        assignment = _run_template(channel, process, is_base=is_base)
    if worker.is_session:
        # In a clone, only this variable keeps the channel open until the function returns.
        session = Session(worker, channel, process, memory_before)
        session.run(link)
    else:
        control.send(channel, ready=True)
        _answer_request(worker, link, process)
    process_tree.kill_children()  # now, since the master kills this process once its channel closes
    imported.disk.mark_reusable()


def _run_template(channel: socket.socket, process: EnvProcess, *, is_base: bool) -> _Assignment:
    """Fork for each assignment, and return it in the fork. A checkpoint may get one for itself."""
    process_tree.adopt(not is_base)  # the master kills what the base template's forks leave behind
    poll = select.poll()
    poll.register(channel, select.POLLIN)
    while True:
        for pid, code in process_tree.reap_children():
            control.send(channel, exited=pid, code=code)
        if not poll.poll(_REAP_EVERY_MS if is_base else None):
            continue
        if (message := control.receive(channel)) is None:
            flush_output()
            os._exit(0)
        if "assign" not in message:  # it was meant for the session that this process began as
            for each in message["descriptors"]:
                os.close(each)
            continue
        worker, (link, *rest) = (
            message["attachment"],
            map(control.as_socket, message["descriptors"]),
        )
        if not rest:
            name_process("env-episode")
            return _Assignment(worker, link, channel, needs_disk_layer=False)
        if _fork(new_channel := rest[0], process.imported, is_base=is_base):
            channel.close()
            process.loop.after_fork()
            return _Assignment(worker, link, new_channel, needs_disk_layer=is_base)
        link.close()
        new_channel.close()


def _fork(channel: socket.socket, imported: ImportedEnv, *, is_base: bool) -> bool:
    """Fork a template, and return true in the child. A checkpoint's files change, so are copied."""
    try:
        with imported.generators.cloning():
            return fork_child(channel) if is_base else fork_clone(channel, imported.disk)
    except (OSError, RolloutError) as error:  # the master sees the channel close
        tracebacks.show(error)
        return False


def _answer_request(worker: Worker, link: socket.socket, process: EnvProcess) -> None:
    """Answer one HTTP request outside any session, or serve one of the app's own WebSockets."""
    assert worker.request is not None

    def mark_closing() -> None:
        process.status.activity[worker.slot] = CLOSING

    try:
        if process.env is None:
            process.imported.generators.begin()
        factory = process.imported.factory()
        if worker.is_app_socket:
            app = factory.request_handler(process.loop, worker.caller, process.env)
            serve_socket(link, worker.request, app, mark_closing)
        else:
            response = factory.answer(worker.request, process.loop, worker.caller, process.env)
            with suppress(OSError):
                link.sendall(http_reply(response.status, response.body, response.headers))
    except Exception as error:
        return _refuse(worker, link, process.status, error)
    mark_closing()
    process.loop.close()


def _refuse(worker: Worker, link: socket.socket, status: SharedStatus, cause: Exception) -> None:
    """Tell the client why its env could not be built."""
    code = hosting.UNAUTHORIZED if isinstance(cause, AuthFailed) else "FACTORY_ERROR"
    details = {"factory_name": ""} if worker.over_http else {}  # as in a stock server's error
    reply = refusal_for(worker, code, tracebacks.report(cause), details)
    status.activity[worker.slot] = CLOSING
    with suppress(OSError):
        link.sendall(reply)
