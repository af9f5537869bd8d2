"""A real model behind `transformers serve`, on loopback. The first use downloads it."""

import sys
from contextlib import contextmanager
from pathlib import Path

from tests.support.processes import Server

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


class _ModelServer(Server):
    def __init__(self):
        super().__init__("", env={"OMP_NUM_THREADS": "1", "HF_HUB_DISABLE_TELEMETRY": "1"})
        self._command = [Path(sys.executable).with_name("transformers"), "serve", MODEL]
        self._command += ["--host", "127.0.0.1", "--port", str(self.port)]
        self._command += ["--device", "cpu", "--dtype", "float32"]


@contextmanager
def model_server():
    """Yields the base URL."""
    with _ModelServer() as server:
        yield f"{server.url}/v1"
