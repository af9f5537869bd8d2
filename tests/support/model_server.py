"""A real model behind real servers, on loopback. The first use downloads it."""

import shutil
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

from tests.support.processes import Server, http_get
from tests.support.venvs import kept

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CONTEXT = 1024
"""Of vLLM and llama.cpp, as they are started here."""

_VLLM_ON_CPU = Path(__file__).with_name("vllm_on_cpu")


class _ModelServer(Server):
    def __init__(self, *command):
        super().__init__("", env={"OMP_NUM_THREADS": "1", "HF_HUB_DISABLE_TELEMETRY": "1"})
        self._command = [*map(str, command), "--host", "127.0.0.1", "--port", str(self.port)]

    def _healthy(self):
        try:
            return http_get(self.url + self._health) is not None  # vLLM's has no body
        except OSError:
            return False


@contextmanager
def _serving(*command):
    with _ModelServer(*command) as server:
        yield f"{server.url}/v1"


def model_server():
    """`transformers serve`. Like the two below, it yields the base URL."""
    program = Path(sys.executable).with_name("transformers")
    return _serving(program, "serve", MODEL, "--device", "cpu", "--dtype", "float32")


def model_folder():
    from huggingface_hub import snapshot_download

    return Path(snapshot_download(MODEL, allow_patterns=["*.json", "*.txt", "model.safetensors"]))


def vllm_server(folder=None):
    """`folder` holds another model, to serve under the same name."""
    # Or else a schema allows any amount of whitespace, and a small model may write nothing else.
    compact = '{"backend": "xgrammar", "disable_any_whitespace": true}'
    flags = ["--max-model-len", CONTEXT, "--structured-outputs-config", compact]
    flags += ["--served-model-name", MODEL, "--enable-prompt-tokens-details"]
    return _serving(_VLLM_ON_CPU / "serve", _vllm_venv(), folder or model_folder(), *flags)


@contextmanager
def llama_cpp_server():
    from tests.support.gguf_file import write_gguf

    program = shutil.which("llama-server")
    assert program, "put llama.cpp's llama-server on PATH; .ci/run shows how to install it"
    with tempfile.TemporaryDirectory() as folder:
        write_gguf(MODEL, file := Path(folder, "model.gguf"))
        flags = ["--alias", MODEL, "--jinja", "--offline", "--threads", 1]
        flags += ["--parallel", 4, "--ctx-size", 4 * CONTEXT]  # which its slots divide
        with _serving(program, "--model", file, *flags) as url:
            yield url


def _vllm_venv():
    sources = [_VLLM_ON_CPU / name for name in ("install", "cpu_ops.py", "pyproject.toml")]
    return kept(
        "vllm",
        "".join(map(Path.read_text, sources)),
        lambda folder: subprocess.run([sources[0], folder, sys.executable], check=True),
    )
