"""The bound for a process per session: a fork that calls the env and does nothing else.

It has no private files, seeds, timeouts, pings or resent steps, and takes only short messages.
"""

import gc
import os
import re
import signal
import socket
import struct

from openenv.core.env_server.serialization import serialize_observation
from pydantic_core import from_json, to_json
from websockets.utils import accept_key

from rollout_transports.speedups import apply_mask

from .host_env import Add, Concurrent

ACCEPTED = "HTTP/1.1 101 OK\r\nUpgrade: websocket\r\nConnection: Upgrade\r\nSec-WebSocket-Accept: "


def serve(link: socket.socket) -> None:
    if not (key := re.search(r"Sec-WebSocket-Key: (\S+)", link.recv(4096).decode())):
        return
    link.sendall(f"{ACCEPTED}{accept_key(key[1])}\r\n\r\n".encode())
    env, data = Concurrent(), bytearray(4096)
    while (count := link.recv_into(data)) and data[0] != 0x88:
        if data[0] != 0x81:
            link.sendall(b"\x8a\x00")
            continue
        request = from_json(apply_mask(data[6:count], data[2:6]))
        if (kind := request["type"]) == "step":
            seen = env.step(Add.model_validate(request["data"]))
        elif kind == "reset":
            seen = env.reset()
        elif kind == "state":
            link.sendall(b'\x81\x1a{"type":"state","data":{}}')
            continue
        else:
            return
        reply = to_json({"type": "observation", "data": serialize_observation(seen)})
        size = len(reply)
        head = ("!BB", size) if size < 126 else ("!BBH", 126, size) if size < 2**16 else None
        form, *sizes = head or ("!BBQ", 127, size)
        link.sendall(struct.pack(form, 0x81, *sizes) + reply)


if __name__ == "__main__":
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    gc.freeze()
    with socket.create_server(("127.0.0.1", 0), backlog=2048) as listener:
        print(f"http://127.0.0.1:{listener.getsockname()[1]}", flush=True)
        listener.settimeout(3600)  # bounds the life of a server whose benchmark was killed
        while True:
            with listener.accept()[0] as link:
                if not os.fork():
                    try:
                        link.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                        serve(link)
                    finally:
                        os._exit(0)
