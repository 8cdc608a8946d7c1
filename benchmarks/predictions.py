"""Preflight's predictions for SmolLM2 on the CPU, against real runs."""

import json
import shutil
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

OFFLOAD = {"offload": True, "mixed_precision": "bf16"}
# Sequence length, Trainer's arguments, and the `train` section.
CASES = {
    "single": (128, {}, {}),
    "single, 4×256 tokens": (256, {"per_device_train_batch_size": 4}, {}),
    "single, Adafactor, checkpointing": (256, {"optim": "adafactor", "gradient_checkpointing": True}, {}),
    "bf16 autocast": (128, {}, {"mixed_precision": "bf16"}),
    "bf16 autocast, 4×512 tokens": (512, {"per_device_train_batch_size": 4}, {"mixed_precision": "bf16"}),
    "ddp": (128, {}, {"processes": 2}),
    "zero2": (128, {}, {"processes": 2, "strategy": "zero2"}),
    "zero3": (128, {}, {"processes": 2, "strategy": "zero3"}),
    "zero2, offload": (128, {"gradient_accumulation_steps": 2}, {"strategy": "zero2", **OFFLOAD}),
    "zero2, offload, Adafactor": (128, {"optim": "adafactor"}, {"strategy": "zero2", **OFFLOAD}),
    "zero3, offload": (128, {}, {"strategy": "zero3", **OFFLOAD}),
    "360M": (128, {}, {}),
    "360M, LoRA": (128, {}, {"lora": {}}),
}


def peak_memory(argv, env):
    """The highest sum of the trainer's and its launcher's resident memory, sampled every 20 ms."""
    process, peak = subprocess.Popen(argv, env=env, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL), 0
    while process.poll() is None:
        with suppress(psutil.Error):
            children = psutil.Process(process.pid).children(recursive=True)
            peak = max(
                peak,
                sum(each.memory_info().rss for each in children if "regraft.train.builtin.entry" in each.cmdline()),
            )
        time.sleep(0.02)
    if process.returncode:
        sys.exit(f"{argv} failed")
    return peak


def main(work):
    targets, peaks = [], {}
    for name in sys.argv[1:] or CASES:
        length, arguments, train = CASES[name]
        arguments = {"max_steps": 3, "per_device_train_batch_size": 1, **arguments}
        model = MODEL.replace("135M", "360M") if "360M" in name else MODEL
        config = write_config(work / "case", model, length, arguments, **train)
        predicted = json.loads(subprocess.check_output([REGRAFT, "preflight", config, "--json"]))["predicted"]
        memory = peaks[name] = peak_memory([REGRAFT, "train", config], without_a_server(work / "prefect"))
        size = sum(path.stat().st_size for path in (work / "case/run/checkpoint-3").rglob("*") if path.is_file())
        for what, guess, real, limit in (
            ("checkpoint", predicted["checkpoint_bytes"], size, 0.02),
            ("host memory", predicted["host_bytes"], memory, 0.15),
        ):
            figure = f"{guess / 1e9:.3f} GB predicted, {real / 1e9:.3f} GB real, {guess / real - 1:+.1%}"
            print(f"{name}: {what}: {figure}", flush=True)
            targets.append((f"{name}: {what} within {limit:.0%}", figure, abs(guess / real - 1) <= limit))
        shutil.rmtree(work / "case")
    if {"360M", "360M, LoRA"} <= peaks.keys():
        share = peaks["360M, LoRA"] / peaks["360M"]
        targets.append(("LoRA needs at most half of full training's memory", f"{share:.2f}", share <= 0.5))
    report_targets(targets)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Path(folder))
