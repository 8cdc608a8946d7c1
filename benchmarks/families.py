"""The benchmarks' models on the disk, and in or out of the page cache. Imports nothing heavy."""

import argparse
import os
import shutil
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

from benchmarks.timing import CONTENDERS, files_in, timed, warm

CHECKPOINTS = 8
FLOORS = {
    "warm": ("cached cached 2", "cached direct 4", "cached direct 8"),
    "cold": ("cached direct 4", "direct direct 4", "direct direct 8"),
}


def parser_for(description, models):
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--work", type=lambda text: Path(text).resolve(), default="runs/benchmarks", help="needs 60 GB")
    parser.add_argument("--models", nargs="+", default=models, choices=models)
    parser.add_argument("--keep", action="store_true", help="leave each model on the disk, for the next time")
    return parser


@contextmanager
def family(arguments, name, *, blend=False):
    """Yields its folder, which holds checkpoint, base, instruct and residual, and for a `blend` more of each."""
    further = ["blend"] if blend else []
    folder = arguments.work / "-".join([name, *further])
    if not (folder / "ready").exists():
        subprocess.run([sys.executable, "-m", "benchmarks.models", name, folder, *further], check=True)
    yield folder
    if not arguments.keep:
        shutil.rmtree(folder)


def evict(*folders):
    os.sync()
    for path in files_in(folders):
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def cached_share(folders):
    paths = files_in(folders)
    listed = subprocess.check_output(["fincore", "--bytes", "--noheadings", "--output", "RES", *paths])
    return sum(map(int, listed.split())) / sum(path.stat().st_size for path in paths)


def timed_with_cache(argv, cache, inputs, out):
    shutil.rmtree(out, ignore_errors=True)
    (warm if cache == "warm" else evict)(*inputs)
    if cache == "warm" and cached_share(inputs) < 0.9:  # A virtual machine may take idle pages back.
        warm(*inputs)
        if (share := cached_share(inputs)) < 0.9:
            print(f"only {share:.0%} of the inputs stayed in the page cache", flush=True)
    return timed(argv, synced=out)


def floor(way, out, inputs=()):
    return [sys.executable, CONTENDERS / "floor.py", *way.split(), out, *inputs]
