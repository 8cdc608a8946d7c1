"""One graft from each other trainer's layout, against the floor: `make bench-layouts`."""

import shutil
import subprocess
import sys
from pathlib import Path

from benchmarks.families import FLOORS, family, floor, parser_for, timed_with_cache
from benchmarks.timing import REGRAFT, report_targets, summary
from regraft.process.ports import free_port

SAVES = {
    "torchtitan": "step-1",
    "verl": "global_step_1",
    "lightning": "epoch=0-step=1.ckpt",
    "torchtune": "epoch_1",
}


def against_the_floor(folder, save, cache, rounds):
    """The floor reads the same values from one plain file."""
    out, pair = folder / "out", [folder / "base", folder / "instruct"]
    plain, ours = [folder / "checkpoint", *pair], [save.parent, *pair]
    way = min(FLOORS[cache], key=lambda way: timed_with_cache(floor(way, out, plain), cache, plain, out).seconds)
    graft = [REGRAFT, "graft", save, "--base", pair[0], "--instruct", pair[1], "--out", out]
    contenders = [(floor(way, out, plain), plain), (graft, ours)]
    timings = [[timed_with_cache(argv, cache, inputs, out) for argv, inputs in contenders] for _ in range(rounds)]
    return [summary(each) for each in zip(*timings, strict=True)]


def main():
    parser = parser_for(__doc__, ["1.9GB"])
    parser.add_argument("--rounds", type=int, default=3)
    arguments, targets = parser.parse_args(), []
    with family(arguments, "1.9GB") as folder:
        if not (runs := folder / "runs").exists():
            launch = [Path(sys.executable).with_name("torchrun"), "--nproc_per_node=2", f"--master_port={free_port()}"]
            subprocess.run([*launch, "-m", "benchmarks.saves", folder / "checkpoint", runs], check=True)
        for trainer, name in SAVES.items():
            for cache in FLOORS:
                least, ours = against_the_floor(folder, runs / trainer / name, cache, arguments.rounds)
                print(trainer, cache, f"regraft {ours}; the floor {least}", flush=True)
                ratio = ours.seconds / least.seconds
                figures = f"{ratio:.2f}×, {ours.peak_mb:.0f} MB"
                met = ratio <= 1.5 and ours.peak_mb <= 250
                targets.append((f"{trainer}, {cache}: at most 1.5× the floor and 250 MB", figures, met))
        shutil.rmtree(folder / "out")
    report_targets(targets)


if __name__ == "__main__":
    main()
