"""The life of a forked process: it prepares its env, then serves a client or becomes a template."""

import faulthandler
import os
import select
import socket
from contextlib import suppress
from functools import partial

from rollout_transports import hosting
from rollout_transports.errors import AuthFailed, RolloutError

from . import control, process_tree, tracebacks
from .app_sockets import serve_socket
from .connection import http_reply
from .forking import flush_output, fork_child, fork_clone, name_process
from .importing import ImportedEnv
from .packing.pack import Pack
from .preparation import EnvProcess
from .replies import refusal_for
from .session import Session
from .status import CLOSING
from .worker import Setup, Worker

_REAP_EVERY_MS = 20


def run(imported: ImportedEnv, worker: Worker, channel: socket.socket) -> None:
    """Serve a worker in a new fork of the master.

    If this process becomes a template, the call also returns in each of its forks.
    """
    with open(os.devnull, "rb") as nothing:
        os.dup2(nothing.fileno(), 0)
    os.dup2(2, 1)  # the master's stdout is for its address
    faulthandler.enable(2)
    with suppress(AttributeError, OSError):  # so that a request never preempts its client
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    process, needs_disk_layer = EnvProcess(imported, worker, channel), True
    while True:
        try:
            if needs_disk_layer:
                imported.disk.add_layer()
            role = process.prepare()
        except Exception as error:
            return _refuse(process, error)
        if role == "serve":
            break
        if role == "exit":
            process.set_activity(CLOSING)
            control.send(process.channel, handed_over=True)
            return
        # A checkpoint's files go on changing, so its forks copy them and need no layer on top.
        is_base = needs_disk_layer = process.worker.setup is not Setup.MAKE_CHECKPOINT
        _run_template(process, is_base=is_base)
    if process.worker.pack:
        Pack(process).run()
    elif process.worker.is_session:
        Session(process).run()
    else:
        _answer_request(process)
    process_tree.kill_descendants()  # now, as the master kills us once the channel closes
    imported.disk.mark_reusable()


def _run_template(process: EnvProcess, *, is_base: bool) -> None:
    """Fork for each worker that the master assigns, and return in the fork.

    A checkpoint also returns when it is assigned a worker whose earlier resets it must run itself.
    """
    channel, per_client = process.channel, process.env and process.env.is_per_client
    process.link.close()
    name_process("env-template")
    control.send(channel, became_template=True, per_client=per_client)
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
        process.worker = message["attachment"]
        process.link, *rest = map(control.as_socket, message["descriptors"])
        if not rest:
            return name_process("env-episode")
        if _fork(new_channel := rest[0], process.imported, is_base=is_base):
            channel.close()
            process.channel = new_channel
            return process.loop.after_fork()
        process.link.close()
        new_channel.close()


def _fork(channel: socket.socket, imported: ImportedEnv, *, is_base: bool) -> bool:
    """Fork a template, and return true in the child."""
    try:
        with imported.generators.cloning():
            return fork_child(channel) if is_base else fork_clone(channel, imported.disk)
    except (OSError, RolloutError) as error:  # the master sees the channel close
        tracebacks.show(error)
        return False


def _answer_request(process: EnvProcess) -> None:
    """Answer one HTTP request outside any session, or serve one of the app's own WebSockets."""
    worker, link = process.worker, process.link
    assert worker.request is not None
    control.send(process.channel, ready=True)
    try:
        if process.env is None:
            process.imported.generators.begin()
        factory = process.imported.factory()
        if worker.is_app_socket:
            app = factory.request_handler(process.loop, worker.caller, process.env)
            serve_socket(link, worker.request, app, partial(process.set_activity, CLOSING))
        else:
            response = factory.answer(worker.request, process.loop, worker.caller, process.env)
            with suppress(OSError):
                link.sendall(http_reply(response.status, response.body, response.headers))
    except Exception as error:
        return _refuse(process, error)
    process.set_activity(CLOSING)
    process.loop.close()


def _refuse(process: EnvProcess, cause: Exception) -> None:
    """Tell the client why its env could not be built."""
    code = hosting.UNAUTHORIZED if isinstance(cause, AuthFailed) else "FACTORY_ERROR"
    details = {"factory_name": ""} if process.worker.over_http else {}  # as a stock server does
    reply = refusal_for(process.worker, code, tracebacks.report(cause), details)
    process.set_activity(CLOSING)
    with suppress(OSError):
        process.link.sendall(reply)
