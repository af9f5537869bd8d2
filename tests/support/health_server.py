"""A server that starts at once and has only `/health`: `health_server.py FOLDER PORT [MODE]`.

It leaves its process id, and its child's, in FOLDER. `PEERS` makes it wait for that many ids.
"""

import os
import signal
import sys
import time
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path


class Health(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response({"foreign": 404, "unready": 503}.get(mode, 200))
        self.end_headers()
        self.wfile.write(b'{"status": "healthy"}')

    def log_message(self, *args):
        pass


if __name__ == "__main__":
    folder, port, mode = Path(sys.argv[1]), int(sys.argv[2]), "".join(sys.argv[3:])
    if mode == "stubborn":
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
    is_child = not os.fork()
    (folder / f"{os.getpid()}.started").touch()
    if is_child:
        time.sleep(300)
        sys.exit()
    print("loading with", os.environ.get("API_KEY"), os.environ.get("COLOUR"), flush=True)
    while len(list(folder.glob("*.started"))) < int(os.environ.get("PEERS", 2)):
        time.sleep(0.01)
    if mode == "crash":
        print(*(f"line {number}" for number in range(5000)), sep="\n", flush=True)
        sys.exit("no GPU found")
    HTTPServer(("127.0.0.1", port), Health).serve_forever()
