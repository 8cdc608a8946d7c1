"""What supervision costs: the same trainer's steps a second, alone and under `regraft train`.

A shared machine's speed drifts by more than the target, so a second figure does not depend on it: the CPU time that
all of regraft's and Prefect's processes take while the trainer runs, as a share of the trainer's own.
"""

import json
import re
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil

from benchmarks.runs import without_a_server
from benchmarks.timing import REGRAFT, report_targets
from benchmarks.training import MODEL, write_config

FIRST, LAST, ROUNDS = 4, 34, 3


def cpu_seconds(top):
    """The trainer's, and everything else's."""
    totals = [0, 0]
    for process in (top, *top.children(recursive=True)):
        with suppress(psutil.Error):
            totals[process.cmdline()[1:3] != ["-m", "regraft.train.builtin.entry"]] += sum(process.cpu_times()[:2])
    return totals


def measured(argv, env, root):
    """Steps a second, and the others' share of CPU time, once the trainer is warm."""
    logs, marks = root / "logs", {}
    shutil.rmtree(logs, ignore_errors=True)
    logs.mkdir(parents=True)
    # A trainer that runs alone prints its steps here. A supervised one has its own file in the same folder.
    with (logs / "output.log").open("w") as output:
        process = subprocess.Popen(argv, env=env, stdout=output, stderr=subprocess.STDOUT)
    while process.poll() is None:
        printed = re.findall(r"step (\d+)/\d+ loss", "".join(path.read_text() for path in logs.glob("*.log")))
        if FIRST <= (step := max(map(int, printed), default=0)) <= LAST and step not in marks:
            marks[step] = (step, time.monotonic(), *cpu_seconds(psutil.Process(process.pid)))
        time.sleep(0.05)
    if process.returncode:
        sys.exit(f"{argv} failed")
    shutil.rmtree(next(root.glob("checkpoint-*")))
    earliest, latest = marks[min(marks)], marks[max(marks)]
    steps, seconds, trainer, others = (last - first for first, last in zip(earliest, latest, strict=True))
    return steps / seconds, others / trainer


def main(work):
    config = write_config(work / "case", MODEL, 128, {"max_steps": LAST + 1, "per_device_train_batch_size": 1})
    root, env = work / "case/run", without_a_server(work / "prefect")
    supervised, alone = [], []
    for _ in range(ROUNDS):
        supervised.append(measured([REGRAFT, "train", config], env, root))
        assert json.loads((root / "launch/trainer.json").read_text())["resume"] is None
        alone.append(
            measured([sys.executable, "-m", "regraft.train.builtin.entry", root / "launch/trainer.json"], env, root)
        )
    for name, runs in (("alone", alone), ("supervised", supervised)):
        print(f"{name}: {', '.join(f'{rate:.3f}' for rate, _ in runs)} steps a second")
    cost = 1 - statistics.median(rate for rate, _ in supervised) / statistics.median(rate for rate, _ in alone)
    share = statistics.median(share for _, share in supervised)
    report_targets(
        [
            ("under 2% of the steps a second", f"{cost:+.1%}", cost < 0.02),
            ("under 2% of the trainer's CPU time", f"{share:.1%}", share < 0.02),
        ]
    )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Path(folder))
