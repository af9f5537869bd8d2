"""Venvs for software with pins of its own. Each is built once and kept."""

import os
import subprocess
import sys
import tomllib
from importlib.metadata import distribution

from tests.support.processes import ROOT

_QUIET = {
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_DATASETS_OFFLINE": "1",
    "HF_HUB_OFFLINE": "1",
    "RAY_USAGE_STATS_ENABLED": "0",
    "TINKER_TELEMETRY": "0",
    "WANDB_MODE": "disabled",
    "WANDB_ERROR_REPORTING": "false",
}


def kept(name, recipe, build):
    """The venv's folder. `build(folder)` runs again only when the `recipe` has changed."""
    folder = ROOT / f".venv-{name}"
    stamp, wanted = folder / "installed.txt", f"{sys.version} {recipe}"
    if not stamp.exists() or stamp.read_text() != wanted:
        build(folder)
        stamp.write_text(wanted)
    return folder


def python_with(name, *installs):
    """Each of `installs` is the arguments of one `pip install`."""

    def build(folder):
        subprocess.run([sys.executable, "-m", "venv", "--clear", folder], check=True)
        for each in installs:
            pip = [folder / "bin" / "python", "-m", "pip", "install", "--quiet", "--no-compile"]
            subprocess.run([*pip, *each], check=True)

    return str(kept(name, installs, build) / "bin" / "python")


def trainer_python(extra):
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    needs = [*project["dependencies"], *project["optional-dependencies"][extra]]
    # torch comes first, or the trainer would choose a build with CUDA.
    # The needs are named so that a change to them builds it again.
    installs = ["torch==2.13.0"], [*needs, "pytest", "pytest-timeout"], ["-e", f"{ROOT}[{extra}]"]
    return python_with(extra, *installs)


def run_suite(extra, url):
    """Runs tests/heavy/in_EXTRA.py in that trainer's venv, offline, with a server at `url`."""
    from huggingface_hub import snapshot_download

    from tests.support.mcp_server import mcp_url
    from tests.support.model_server import MODEL

    model = snapshot_download(MODEL, allow_patterns=["*.json", "*.txt"])
    path = os.pathsep.join(map(str, [ROOT, ROOT / "examples"]))  # which Ray's workers inherit
    env = os.environ | _QUIET | {"ENV_URL": url, "MODEL_PATH": model, "PYTHONPATH": path}
    template = distribution("trl").locate_file("trl/chat_templates/qwen3_vl.jinja")
    env |= {"MCP_URL": mcp_url(), "VISION_TEMPLATE": str(template)}
    pytest = [trainer_python(extra), "-m", "pytest", "--noconftest", "-o", "addopts=", "-q"]
    done = subprocess.run([*pytest, f"tests/heavy/in_{extra}.py"], cwd=ROOT, env=env)
    assert done.returncode == 0, "a test failed in the trainer's venv; its output is below"
