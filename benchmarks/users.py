"""A seeded, stateful property test. In each step a user does something to a run, then regraft runs with clean-up on,
and is sometimes killed. After each step the oracle must find every checkpoint's weights and a good checkpoint to
resume: on the disk, and in the backup alone."""

import argparse
import json
import multiprocessing
import tempfile
from collections import Counter
from pathlib import Path

import torch

from benchmarks.released import released_source
from benchmarks.timing import report_targets
from tests.support.direct import Direct
from tests.support.user import User, make_models

STEPS_A_RUN = 16


def play(seeds, family, source=None, steps=STEPS_A_RUN):
    """The counts of what happened, and each run's losses with its history."""
    torch.set_num_threads(1)
    counts, losses = Counter(), {}
    with Direct(source, scores=True) as product:
        for seed in seeds:
            with tempfile.TemporaryDirectory() as folder:
                user = User(Path(folder), family, seed, product)
                if lost := user.play(steps, to_the_end=source is not None):
                    losses[seed] = lost, "\n".join(user.history)
                counts += user.counts
            if source is None:
                print(f"seed {seed} lost {sorted(lost) or 'nothing'}", flush=True)
    del counts["names"]
    return counts, losses


def kinds_of(losses):
    return Counter(kind for lost, _ in losses.values() for kind in {each.partition(":")[0] for each in lost})


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=10_000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--processes", type=int, default=2)
    parser.add_argument("--released-runs", type=int, default=20, help="runs of release 0.1, which must lose something")
    arguments = parser.parse_args()
    seeds = range(arguments.seed, arguments.seed - arguments.steps // -STEPS_A_RUN)
    with tempfile.TemporaryDirectory() as work, multiprocessing.get_context("spawn").Pool(arguments.processes) as pool:
        family = make_models(Path(work, "family"))
        shares = [(seeds[first :: arguments.processes], family) for first in range(arguments.processes)]
        results = pool.starmap(play, shares)
        _, by_released = play(range(arguments.released_runs), family, released_source(Path(work)))
    counts = sum((each for each, _ in results), Counter())
    losses = {seed: each for _, found in results for seed, each in found.items()}
    for seed, (lost, history) in losses.items():
        print(f"seed {seed} lost {lost}:\n{history}")
    print(json.dumps(dict(sorted(counts.items()))))
    caught = f"{len(by_released)} runs: {dict(kinds_of(by_released))}"
    report_targets(
        [
            (f"0 runs lost anything in {counts['steps']} steps", len(losses), not losses),
            (f"the oracle catches release 0.1; of {arguments.released_runs} runs", caught, bool(by_released)),
        ]
    )


if __name__ == "__main__":
    main()
