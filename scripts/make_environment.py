"""Makes a virtual environment, with a CPU build of torch where there is no GPU."""

import argparse
import re
import shutil
import subprocess
import sys
import sysconfig
import venv
from importlib import metadata
from pathlib import Path

TORCH = "torch==2.13.0"
CPU_INDEX = "https://download.pytorch.org/whl/cpu"
# What images and other trainers pin.
HELD_BY_OTHERS = (
    "torch transformers accelerate datasets huggingface-hub pydantic fsspec deepspeed cachetools llvmlite zstandard "
    "nvidia-ml-py"
)


def floor_of(name: str) -> str:
    return re.findall(rf'"{name}>=([0-9.]+)', (Path(__file__).parents[1] / "pyproject.toml").read_text())[0]


def has_gpu() -> bool:
    return (
        bool(shutil.which("nvidia-smi")) and subprocess.run(["nvidia-smi", "-L"], capture_output=True).returncode == 0
    )


def usable_torch(path: list[str]) -> Path | None:
    """The folder that holds it."""
    for found in metadata.distributions(name="torch", path=path):
        ours, floor = (tuple(map(int, each.split(".")[:2])) for each in (found.version, floor_of("torch")))
        return Path(str(found.locate_file(""))) if ours >= floor else None
    return None


def lend_programs(programs: Path) -> None:
    """pip writes none for a package that it finds installed, and theirs would start the other interpreter."""
    for theirs in Path(sysconfig.get_path("scripts")).iterdir():
        ours = programs / theirs.name
        if theirs.name in ("torchrun", "accelerate", "deepspeed", "prefect", "pytest", "ruff", "mypy", "ninja"):
            if ours.exists():
                continue
            ours.write_bytes(
                re.sub(rb"\A#!.*python.*", lambda _: b"#!" + bytes(programs / "python"), theirs.read_bytes())
            )
            ours.chmod(0o755)


def main(folder: Path, requirements: list[str], keep_torch: bool, floors: bool) -> None:
    if sys.version_info < (3, 11):  # noqa: UP036  This runs before pip can check it.
        sys.exit("regraft needs Python 3.11 or later. Name one: make PYTHON=python3.11 ...")
    if not (folder / "bin/pip").exists():
        venv.create(folder, with_pip=True, symlinks=True)
    install = [str(folder / "bin/python"), "-m", "pip", "install", "--quiet"]
    print(f"installing into {folder}; the first time takes a few minutes", flush=True)
    subprocess.run([*install, "--upgrade", "pip"], check=True)
    packages = next(folder.glob("lib/python*/site-packages"))
    has_own = usable_torch([str(packages)])
    lender = usable_torch(sys.path) if keep_torch and not has_own else None
    if lender:
        print(f"keeping the torch in {lender}", flush=True)
        (packages / "with-installed-torch.pth").write_text(f"{lender}\n")
    elif not has_own:
        torch = f"torch=={floor_of('torch')}.*" if floors else TORCH
        from_cpu_index = [*install, torch, "--index-url", CPU_INDEX, "--retries", "1"]
        # Behind a mirror, PyTorch's own index is out of reach, and pip's settings decide which build it is.
        if has_gpu() or subprocess.run(from_cpu_index, capture_output=True).returncode:
            subprocess.run([*install, torch], check=True)
    pins = [f"{name}=={floor_of(name)}.*" for name in HELD_BY_OTHERS.split()] if floors else []
    subprocess.run([*install, "torch", *requirements, *pins], check=True)
    if lender:
        lend_programs(folder.absolute() / "bin")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--keep-torch", action="store_true", help="use this interpreter's torch, if it is new enough")
    parser.add_argument("--floors", action="store_true", help="the oldest releases that pyproject.toml allows")
    parser.add_argument("folder", type=Path)
    parser.add_argument("requirements", nargs=argparse.REMAINDER)
    try:
        main(**vars(parser.parse_args()))
    except subprocess.CalledProcessError as error:
        sys.exit(error.returncode)
