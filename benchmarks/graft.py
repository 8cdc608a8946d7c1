"""One graft of a 1.9 GB model, against the floor and three peers: `make bench-graft`."""

import argparse
import json
import shutil
import subprocess
import sys
from pathlib import Path

from benchmarks.timing import CONTENDERS, REGRAFT, report_targets, summary, timed, warm

FLOORS = ("cached 2", "direct 4", "direct 8")  # How it writes, and in how many threads.


def prepared(work):
    if not (work / "ready").exists():
        shutil.rmtree(work / "residual", ignore_errors=True)
        subprocess.run([sys.executable, "-m", "benchmarks.models", work], check=True)
    return [work / name for name in ("checkpoint", "base", "instruct", "residual")]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--work", type=Path, default=Path("runs/benchmarks"), help="needs 12 GB")
    parser.add_argument("--peers", type=Path, help="an environment with mergekit and residuals; else they are left out")
    parser.add_argument("--rounds", type=int, default=2, help="the floor and regraft run five times in each")
    arguments = parser.parse_args()
    work, peers = arguments.work.resolve(), arguments.peers
    checkpoint, base, instruct, residual = prepared(work)
    out, recipe = work / "out", work / "mergekit.yaml"
    models = [{"model": str(model), "parameters": {"weight": 1}} for model in (checkpoint, instruct)]
    settings = {"merge_method": "task_arithmetic", "base_model": str(base), "dtype": "float32", "out_dtype": "bfloat16"}
    recipe.write_text(json.dumps({**settings, "models": models}))

    quick = {}
    for inputs, folders, options in (
        ("stored", [residual], ["--residual", residual]),
        ("pair", [base, instruct], ["--base", base, "--instruct", instruct]),
    ):
        for way in FLOORS:
            quick[f"floor, {way}, {inputs}"] = [
                sys.executable,
                CONTENDERS / "floor.py",
                *way.split(),
                out,
                checkpoint,
                *folders,
            ]
        quick[f"regraft, {inputs}"] = [REGRAFT, "graft", checkpoint, "--out", out, *options]
    slow = {}
    if peers:
        slow = {
            "plain script, stored": [sys.executable, CONTENDERS / "plain.py", out, checkpoint, residual],
            "residuals, stored": [peers / "bin/python", CONTENDERS / "residuals_package.py", out, checkpoint, residual],
            "mergekit, pair": [peers / "bin/mergekit-yaml", recipe, out],
        }
    timings = {name: [] for name in quick | slow}
    for name, argv in ([*quick.items()] * 5 + [*slow.items()]) * arguments.rounds:
        shutil.rmtree(out, ignore_errors=True)
        warm(checkpoint, *([residual] if "stored" in name else [base, instruct]))
        timings[name].append(timed(argv, synced=out))
    shutil.rmtree(out)

    results = {name: summary(runs) for name, runs in timings.items()}
    print(f"{'':26}{'median s':>9}{'range':>14}{'CPU s':>8}{'peak MB':>9}")
    for name, result in results.items():
        spread = f"{min(run.seconds for run in timings[name]):.2f}-{max(run.seconds for run in timings[name]):.2f}"
        print(f"{name:26}{result.seconds:9.2f}{spread:>14}{result.cpu_seconds:8.2f}{result.peak_mb:9.0f}")
    targets = []
    for inputs in ("stored", "pair"):
        ours = results[f"regraft, {inputs}"]
        ratio = ours.seconds / min(results[f"floor, {way}, {inputs}"].seconds for way in FLOORS)
        targets.append((f"{inputs}: at most 1.3× the floor", f"{ratio:.2f}×", ratio <= 1.3))
        targets.append((f"{inputs}: under 300 MB", f"{ours.peak_mb:.0f} MB", ours.peak_mb < 300))
    for name, wanted in zip(slow, (5, 3, 5), strict=False):
        ratio = results[name].seconds / results[f"regraft, {name.split(', ')[1]}"].seconds
        targets.append((f"at least {wanted}× faster than {name}", f"{ratio:.1f}×", ratio >= wanted))
    report_targets(targets)


if __name__ == "__main__":
    main()
