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
from .disks.open_files import close_all_but
from .forking import begin_child, flush_output, fork_clone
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
        needs_disk_layer = _run_template(process)
    if process.worker.pack:
        Pack(process).run()
    elif process.worker.is_session:
        Session(process).run()
    else:
        _answer_request(process)
    process_tree.kill_descendants()  # now, as the master kills us once the channel closes
    imported.disk.mark_reusable()
    flush_output()
    # The next episode starts when the channel closes. It must find the env's ports and locks free,
    # but need not wait while this memory is.
    close_all_but(0, 1, 2, process.channel.fileno())
    process.channel.close()
    os._exit(0)


def _run_template(process: EnvProcess) -> bool:
    """Be a template. Return, in each process that gets a worker, whether it needs a disk layer."""
    per_client = process.env and process.env.is_per_client
    process.link.close()
    process_tree.name_process("env-template")
    control.send(process.channel, became_template=True, per_client=per_client)
    if process.worker.setup is Setup.MAKE_CHECKPOINT:
        _run_checkpoint(process)
        return False  # a checkpoint's files go on changing, so its forks have copied them
    process_tree.adopt(False)  # the master kills what the forks leave behind
    flush_output()
    with process.imported.generators.cloning():
        channel = control.as_socket(_fork_on_request(process.channel))
    process.channel.close()
    process.channel = channel
    begin_child(channel, "env-spare")
    process.loop.after_fork()
    process.imported.disk.prepare_layer()
    _await_worker(process)
    process_tree.name_process("env-episode")
    return True


def _fork_on_request(channel: socket.socket) -> int:
    """Fork for each channel that the master sends, and return its descriptor in the fork.

    After a fork, each page that the template touches is copied, so this runs little code.
    """
    poll = select.poll()
    poll.register(channel, select.POLLIN)
    while True:
        control.report_exits(channel)
        if poll.poll(_REAP_EVERY_MS) and (descriptor := control.receive_fork(channel)) is not None:
            try:
                if not os.fork():
                    return descriptor
            except OSError as error:  # the master sees the channel close
                tracebacks.show(error)
            os.close(descriptor)


def _run_checkpoint(process: EnvProcess) -> None:
    """Return in a fork for each worker, and here for one whose earlier resets it must run."""
    process_tree.adopt()
    while new_channel := _await_worker(process):
        try:
            with process.imported.generators.cloning():
                is_fork = fork_clone(new_channel, process.imported.disk)
        except (OSError, RolloutError) as error:  # the master sees the channel close
            tracebacks.show(error)
            is_fork = False
        if is_fork:
            process.channel.close()
            process.channel = new_channel
            return process.loop.after_fork()
        process.link.close()
        new_channel.close()
        control.report_exits(process.channel)
    process_tree.name_process("env-episode")


def _await_worker(process: EnvProcess) -> socket.socket | None:
    """Take the next worker that the master assigns, and return the channel for a fork, if any."""
    while (message := control.receive(process.channel)) is not None:
        if "assign" in message:
            process.worker = message["attachment"]
            process.link, *rest = map(control.as_socket, message["descriptors"])
            return rest[0] if rest else None
        for each in message["descriptors"]:  # it was meant for the session that this began as
            os.close(each)
    flush_output()
    os._exit(0)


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
