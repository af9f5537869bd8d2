"""A stand-in `docker` with `run` and `rm`. `images.json` gives each image's command.

As with the real one, a container outlives its client and sees only the variables passed to it.
Images listen on 8000 inside, or on `INNER_PORT`; if another port is published, nothing answers.
"""

import argparse
import json
import os
import signal
import sys
from contextlib import suppress
from pathlib import Path


def main(state):
    with (state / "calls.jsonl").open("a") as calls:
        print(json.dumps(sys.argv[1:]), file=calls)
    parser = argparse.ArgumentParser()
    parser.add_argument("verb", choices=["run", "rm"])
    parser.add_argument("subject")
    for flag in ("--rm", "--force"):
        parser.add_argument(flag, action="store_true")
    for option in ("--name", "--label", "--publish", "--gpus"):
        parser.add_argument(option)
    parser.add_argument("--env", action="append", default=[])
    given = parser.parse_args()
    if given.verb == "rm":
        with suppress(FileNotFoundError, ProcessLookupError):
            os.killpg(int((state / f"{given.subject}.pid").read_text()), signal.SIGKILL)
        return 0

    images = json.loads((state / "images.json").read_text())
    if given.subject not in images:
        print(f"docker: Error response from daemon: no such image {given.subject}", file=sys.stderr)
        return 125
    env = {name: os.environ[name] for name in ["PATH", *given.env]}
    _, outer, inner = given.publish.split(":")
    port = outer if inner == env.get("INNER_PORT", "8000") else "0"
    argv = [word.replace("{port}", port) for word in images[given.subject]]
    if not (pid := os.fork()):
        # The record is in place before the container leaves the client's process group.
        (state / f"{given.name}.new").write_text(str(os.getpid()))
        (state / f"{given.name}.new").rename(state / f"{given.name}.pid")
        os.setsid()
        os.chdir(Path(__file__).parents[2])
        os.execve(argv[0], argv, env)
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])


if __name__ == "__main__":
    sys.exit(main(Path(os.environ["FAKE_DOCKER_STATE"])))
