"""Virtual environments for peers and test oracles, made on first use under `.envs/`."""

from __future__ import annotations

import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import filelock

ROOT = Path(__file__).resolve().parent.parent
REQUIREMENTS = {
    "tensorflow": ["tensorflow-cpu==2.21.0", "tensorflow-datasets==4.9.10", "pillow", "importlib_resources"],
    "dali": ["nvidia-dali-cuda120", "numpy"],
    "tfrecord": ["torch==2.13.0", "tfrecord"],
    "grain": [
        "grain==0.2.19",
        "tensorflow-datasets==4.9.10",
        "opencv-python-headless",
        "pillow",
        "importlib_resources",
    ],
    "datasets": ["torch==2.13.0", "datasets", "transformers"],
    "mindspore": ["mindspore==2.10.0"],
}
OFFLINE = {"NO_GCE_CHECK": "true", "AWS_EC2_METADATA_DISABLED": "true", "TF_CPP_MIN_LOG_LEVEL": "3"}


def python(name: str | None) -> str:
    """The interpreter of an environment, or our own for None."""
    if name is None:
        return sys.executable
    home = ROOT / ".envs" / name
    interpreter, stamp, wanted = home / "bin" / "python", home / "requirements.txt", "\n".join(REQUIREMENTS[name])
    with filelock.FileLock(ROOT / ".envs" / f"{name}.lock"):
        if not stamp.exists() or stamp.read_text() != wanted:
            print(f"Installing {name} into {home}", file=sys.stderr)
            subprocess.run([_base_python(), "-m", "venv", "--clear", home], check=True)
            subprocess.run(
                [interpreter, "-m", "pip", "install", "-qq", "--no-compile", *REQUIREMENTS[name]], check=True
            )
            stamp.write_text(wanted)
    return str(interpreter)


def _base_python() -> str:
    """An interpreter that MindSpore and TensorFlow have wheels for: ours, or else one on the PATH."""
    if sys.version_info < (3, 13):
        return sys.executable
    for found in filter(None, map(shutil.which, ("python3.12", "python3.11"))):
        if not subprocess.run([found, "-c", "import ensurepip"], capture_output=True).returncode:
            return found
    raise RuntimeError("TensorFlow and MindSpore need an older Python; put python3.12 or python3.11 on the PATH")


def variables(**more: str) -> dict[str, str]:
    """Environment variables that keep cloud clients off the network and make `benchmarks` importable."""
    return {**os.environ, **OFFLINE, "PYTHONPATH": str(ROOT), **more}


if __name__ == "__main__":
    list(ThreadPoolExecutor().map(python, sys.argv[1:]))
