"""ZeRO-3 shards to a grafted model: straight from the shards, against `zero_to_fp32` followed by a graft."""

import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.timing import REGRAFT, report_targets, summary, timed
from regraft.core import hub
from regraft.core.process.ports import free_port

MODELS = ("HuggingFaceTB/SmolLM2-135M", "HuggingFaceTB/SmolLM2-360M")
ROUNDS = 3
WRITE = """
import pathlib, sys
from tests.support import writers
writers.start()
writers.zero(sys.argv[1], pathlib.Path(sys.argv[2]), stage=3, steps=[1], freeze=False)
"""


def measure(model, work):
    base, instruct = hub.locate(model), hub.locate(f"{model}-Instruct")
    launch = [Path(sys.executable).with_name("torchrun"), "--nproc_per_node=2", f"--master_port={free_port()}"]
    subprocess.run([*launch, "--no-python", sys.executable, "-c", WRITE, base, work], check=True, capture_output=True)
    shards, gathered, pair = work / "zero3/checkpoint-1", work / "gathered", ["--base", base, "--instruct", instruct]
    ours, theirs = [], []
    for _ in range(ROUNDS):
        for folder in (gathered, work / "ours", work / "theirs"):
            shutil.rmtree(folder, ignore_errors=True)
        convert = timed([sys.executable, shards / "zero_to_fp32.py", shards, gathered, "--safe_serialization"])
        theirs.append((convert, timed([REGRAFT, "graft", gathered, "--out", work / "theirs", *pair])))
        ours.append(timed([REGRAFT, "graft", shards, "--out", work / "ours", *pair]))
    convert, graft, ours = *map(summary, zip(*theirs, strict=True)), summary(ours)
    print(f"{model}: zero_to_fp32 {convert.seconds:.2f} s and {convert.peak_mb:.0f} MB, graft {graft.seconds:.2f} s")
    print(f"{model}: straight from the shards {ours.seconds:.2f} s and {ours.peak_mb:.0f} MB", flush=True)
    return (convert.seconds + graft.seconds) / ours.seconds, ours.peak_mb


def main():
    results = []
    for model in MODELS:
        with tempfile.TemporaryDirectory() as folder:
            results.append(measure(model, Path(folder)))
    (_, small_peak), (ratio, peak) = results
    report_targets(
        [
            ("at least 3× faster on 360M", f"{ratio:.1f}×", ratio >= 3),
            ("memory does not grow from 135M to 360M", f"{peak / small_peak:.2f}×", peak < 1.1 * small_peak),
        ]
    )


if __name__ == "__main__":
    main()
