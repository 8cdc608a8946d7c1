"""`make_environment.py FOLDER REQUIREMENT…`: a virtual environment, with a CPU build of torch where there is no GPU."""

import shutil
import subprocess
import sys
import venv
from pathlib import Path

TORCH = "torch==2.13.0"
CPU_INDEX = "https://download.pytorch.org/whl/cpu"


def has_gpu() -> bool:
    return (
        bool(shutil.which("nvidia-smi")) and subprocess.run(["nvidia-smi", "-L"], capture_output=True).returncode == 0
    )


def main(folder: str, *requirements: str) -> None:
    if sys.version_info < (3, 11):  # noqa: UP036  This runs before pip can check it.
        sys.exit("regraft needs Python 3.11 or later. Name one: make PYTHON=python3.11 ...")
    if not Path(folder, "bin", "pip").exists():
        venv.create(folder, with_pip=True, symlinks=True)
    install = [str(Path(folder, "bin", "python")), "-m", "pip", "install", "--quiet"]
    print(f"installing into {folder}; the first time takes a few minutes", flush=True)
    subprocess.run([*install, "--upgrade", "pip"], check=True)
    from_cpu_index = [*install, TORCH, "--index-url", CPU_INDEX, "--retries", "1"]
    # Behind a mirror, PyTorch's own index is out of reach, and pip's settings decide which build it is.
    if has_gpu() or subprocess.run(from_cpu_index, capture_output=True).returncode:
        subprocess.run([*install, TORCH], check=True)
    subprocess.run([*install, *requirements], check=True)


if __name__ == "__main__":
    try:
        main(*sys.argv[1:])
    except subprocess.CalledProcessError as error:
        sys.exit(error.returncode)
