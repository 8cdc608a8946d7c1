"""The built-in trainer's speed and memory, beside TRL's SFTTrainer at equal settings: `make bench-trainer`."""

import argparse
import json
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.runs import without_a_server
from benchmarks.timing import CONTENDERS, REGRAFT, report_targets
from benchmarks.training import MODEL, TEXT, write_config
from regraft.core.hardware.cpu import has_fast_bf16

LENGTH, BATCH, FIRST, LAST = 256, 2, 2, 10


def measured(argv, env):
    """Returns the tokens a second once the trainer is warm, and the peak memory of its process in GB."""
    marks, output = [], ""
    with subprocess.Popen(argv, env=env, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as process:
        for line in process.stdout:
            output += line
            if (found := re.search(r"step (\d+)/\d+ loss", line)) and FIRST <= int(found[1]) <= LAST:
                marks.append((int(found[1]), time.monotonic()))
    if process.returncode:
        sys.exit(f"{argv} failed:\n{output[-3000:]}")
    steps, seconds = (last - first for first, last in zip(marks[0], marks[-1], strict=True))
    return steps * LENGTH * BATCH / seconds, float(re.search(r"peak memory of rank 0: ([\d.]+) GB", output)[1])


def compare(work, trl):
    arguments, env = {"max_steps": LAST + 1, "per_device_train_batch_size": BATCH}, without_a_server(work / "prefect")
    (text := work / "long.txt").write_text(TEXT.read_text() * 40)  # So that every sequence that is drawn is full.
    for name, train in (("full training", {}), ("LoRA", {"lora": {"rank": 16}})):
        precision = "bf16" if has_fast_bf16() else "no"
        config = write_config(work / name, MODEL, LENGTH, arguments, mixed_precision=precision, **train)
        settings = json.loads(config.read_text())
        config.write_text(json.dumps(settings | {"data": {"train": str(text), "max_length": LENGTH}}))
        speed, memory = measured([REGRAFT, "train", config], env)
        theirs = [sys.executable, CONTENDERS / "sft_trainer.py", config]
        their_speed, their_memory = measured(theirs, env | {"PYTHONPATH": str(trl)})
        yield f"{name} is faster", f"{speed:.0f} tokens a second, against {their_speed:.0f}", speed > their_speed
        yield f"{name} takes no more memory", f"{memory} GB, against {their_memory}", memory <= their_memory


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trl", type=Path, required=True, help="a folder with TRL in it")
    with tempfile.TemporaryDirectory() as folder:
        report_targets(list(compare(Path(folder), parser.parse_args().trl.resolve())))
