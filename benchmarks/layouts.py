"""One graft from each other trainer's layout, against the floor: `make bench-layouts`."""

import shutil
import subprocess
import sys
from pathlib import Path

from benchmarks.families import FLOORS, family, parser_for
from benchmarks.graft import against_the_floor
from benchmarks.timing import report_targets
from regraft.core.process.ports import free_port

SAVES = {
    "torchtitan": "step-1",
    "verl": "global_step_1",
    "lightning": "epoch=0-step=1.ckpt",
    "torchtune": "epoch_1",
}


def timings(folder, save, cache, rounds):
    """The floor reads the same values from one plain file."""
    base, instruct = pair = [folder / "base", folder / "instruct"]
    arguments = [save, "--base", base, "--instruct", instruct]
    return against_the_floor(folder, [save.parent, *pair], arguments, cache, rounds, [folder / "checkpoint", *pair])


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
                least, ours = timings(folder, runs / trainer / name, cache, arguments.rounds)
                print(trainer, cache, f"regraft {ours}; the floor {least}", flush=True)
                ratio = ours.seconds / least.seconds
                figures = f"{ratio:.2f}×, {ours.peak_mb:.0f} MB"
                met = ratio <= 1.5 and ours.peak_mb <= 250
                targets.append((f"{trainer}, {cache}: at most 1.5× the floor and 250 MB", figures, met))
        shutil.rmtree(folder / "out")
    report_targets(targets)


if __name__ == "__main__":
    main()
