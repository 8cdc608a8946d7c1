"""Eight checkpoints that share a residual, through `regraft merge`, against the floor: `make bench-shared`."""

import os
import shutil
import time

from benchmarks.families import CHECKPOINTS, evict, family, floor, parser_for
from benchmarks.runs import add_training_state, without_a_server
from benchmarks.timing import REGRAFT, report_targets, timed, warm
from regraft.core.storage import sync

# The checkpoints are links to one file, and only the newest graft is kept, so that they fit on a small disk.
KEEP_ONE_GRAFT = f"--set=retention={{checkpoints: {{latest: {CHECKPOINTS}}}, grafts: {{latest: 1}}}}"


def floor_seconds(folder):
    """Like a merge, it reads each checkpoint from the disk and each output back, and deletes all outputs but the last.

    Returns the whole time, and the part of it that went on deleting.
    """
    out, inputs = folder / "out", [folder / "checkpoint", folder / "residual"]
    copying, deletions = 0, []
    for _ in range(CHECKPOINTS):
        evict(inputs[0])
        copying += timed(floor("cached direct 4", out, inputs)).seconds + timed(floor("direct direct 4", out)).seconds
        started = time.perf_counter()
        shutil.rmtree(out)
        sync(folder)
        deletions.append(time.perf_counter() - started)
    deleting = sum(deletions[:-1])
    return copying + deleting, deleting


def merge_seconds(folder):
    root = folder / "run"
    shutil.rmtree(root, ignore_errors=True)
    for step in range(1, CHECKPOINTS + 1):
        add_training_state(
            shutil.copytree(folder / "checkpoint", root / f"checkpoint-{step}", copy_function=os.link), step
        )
    evict(folder / "checkpoint")
    argv = [REGRAFT, "merge", root, "--residual", folder / "residual", KEEP_ONE_GRAFT]
    seconds = timed(argv, env=without_a_server(folder / "prefect")).seconds
    shutil.rmtree(root)
    return seconds


def main():
    arguments, targets = parser_for(__doc__, ["7GB", "30000-tensors"]).parse_args(), []
    for name in arguments.models:
        with family(arguments, name) as folder:
            evict(folder / "base", folder / "instruct")
            for cache, prepare in (("cold", evict), ("warm", warm)):
                times = []
                for contender in (floor_seconds, merge_seconds):
                    prepare(folder / "residual")
                    times.append(contender(folder))
                (least, deleting), ours = times
                floors = f"the floor {least:.1f} s, of which {deleting:.1f} s deleting"
                print(f"{name}, {cache} residual: regraft {ours:.1f} s, {floors}", flush=True)
                targets.append(
                    (f"{name}, {cache}: at most 1.15× the floor", f"{ours / least:.2f}×", ours <= 1.15 * least)
                )
    report_targets(targets)


if __name__ == "__main__":
    main()
