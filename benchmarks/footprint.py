"""The size of a base install and the time of `from rollout import Pool, collect`, in a new venv."""

import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import median

from .table import at_most, show


def import_seconds(python: str | Path, statement: str, cwd: str) -> float:
    program = f"import time; t = time.perf_counter(); {statement}; print(time.perf_counter() - t)"
    return median(
        float(subprocess.check_output([python, "-c", program], cwd=cwd)) for _ in range(5)
    )


def main() -> None:
    with tempfile.TemporaryDirectory() as venv:
        python, root = Path(venv, "bin/python"), Path(__file__).parents[1]
        subprocess.run([sys.executable, "-m", "venv", "--without-pip", venv], check=True)
        install = [sys.executable, "-m", "pip", "--python", python, "install", "--quiet", root]
        subprocess.run(install, check=True, capture_output=True)
        size = sum(path.lstat().st_size for path in Path(venv).rglob("*")) / 1e6
        ours = import_seconds(python, "from rollout import Pool, collect", venv)
        stock = import_seconds(sys.executable, "import openenv.core.generic_client", venv)
    rows = [
        ["base install", f"{size:.0f} MB", at_most(size, 60, " MB")],
        ["`from rollout import Pool, collect`", f"{ours:.2f} s", at_most(ours, 0.5, " s")],
        ["importing the stock client", f"{stock:.2f} s", ""],
    ]
    show("Footprint", ["what", "measured", "target"], rows)


if __name__ == "__main__":
    main()
