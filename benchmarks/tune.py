"""Does `tune` rescue a run whose plain graft fails the gate? SmolLM2-135M, trained hard: `make bench-tune`.

Release 0.1 trains the run, and searches too. A rerun skips the training, and searches afresh.
"""

import argparse
import json
import shutil
import subprocess
from pathlib import Path

from benchmarks.facts import write_corpus
from benchmarks.quality import BASE, INSTRUCT
from benchmarks.released import MODULE, as_released
from benchmarks.runs import with_own_cache, without_a_server
from benchmarks.timing import report_targets, timed

TRAINING = {"max_steps": 120, "save_steps": 30, "learning_rate": 3e-4, "per_device_train_batch_size": 4}


def train(work, version):
    settings = {
        "model": {"base": BASE, "instruct": INSTRUCT},
        "data": {"train": "train.jsonl", "max_length": 96},
        "output_dir": "run",
        "train": {"mixed_precision": "bf16", "args": TRAINING},
    }
    (work / "run.json").write_text(json.dumps(settings))
    subprocess.run([*version, *MODULE, "train", work / "run.json"], check=True)


def search(work, name, version):
    """Returns the minutes and the result of a search in a copy of the run, with no score known beforehand."""
    from regraft.run.tuning import read_tuning

    shutil.rmtree(home := work / name, ignore_errors=True)
    shutil.copytree(work / "run", root := home / "run", ignore=shutil.ignore_patterns("optimizer.pt"))
    env = with_own_cache(without_a_server(home / "prefect"), home / "cache")
    timing = timed(
        [*version, *MODULE, "tune", root, "--domain", work / "held-out.jsonl"], env=env
    )  # It passed the gate.
    tuning = read_tuning(root)
    print(f"{name}: {timing}", flush=True)
    for row in (*tuning.trial_rows(), *tuning.reported_rows()):
        print("; ".join(f"{column}: {cell}" for column, cell in row.items()))
    return timing.seconds / 60, tuning


def targets(work, released):
    from regraft.run.tuning import PLAIN, WINNER

    (minutes, tuning), (before, earlier) = search(work, "today", []), search(work, "released", released)
    loss = {name: scores["domain_loss"].value for name, scores in tuning.reported.items()}
    kept, plain = (loss["instruct"] - loss[name] for name in (WINNER, PLAIN))
    failures, ours, theirs = tuning.trials[0].gate_failures, tuning.reported[WINNER], earlier.reported[WINNER]
    is_as_good = loss[WINNER] <= theirs["domain_loss"].high and ours["instructions"].value >= theirs["instructions"].low
    figures = "; ".join(
        f"{name} {ours[name].value:.3f}, against {theirs[name]}" for name in ("domain_loss", "instructions")
    )
    return [
        ("the plain graft fails the gate", "; ".join(failures) or "it passes", bool(failures)),
        ("the winner keeps 75% of its gain in domain loss", f"{kept:.3f} of {plain:.3f}", kept >= 0.75 * plain > 0),
        ("3× as fast as release 0.1", f"{minutes:.1f} minutes, against {before:.1f}", before >= 3 * minutes),
        ("with as good a winner", figures, is_as_good),
    ]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--work", type=Path, default=Path("runs/tune"), help="needs 12 GB")
    folder = parser.parse_args().work.resolve()
    folder.mkdir(parents=True, exist_ok=True)
    if not (folder / "train.jsonl").exists():
        write_corpus(folder)
    train(folder, release := as_released(folder / "release"))
    report_targets(targets(folder, release))
