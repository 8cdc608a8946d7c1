"""Does `tune` rescue a run whose plain graft fails the gate? SmolLM2-135M, trained hard: `make bench-tune`.

A rerun skips the training, and searches afresh.
"""

import argparse
import json
import shutil
import subprocess
from pathlib import Path

from benchmarks.facts import write_corpus
from benchmarks.quality import BASE, INSTRUCT
from benchmarks.timing import REGRAFT, report_targets, timed

TRAINING = {"max_steps": 120, "save_steps": 30, "learning_rate": 3e-4, "per_device_train_batch_size": 4}


def train(work):
    settings = {
        "model": {"base": BASE, "instruct": INSTRUCT},
        "data": {"train": "train.jsonl", "max_length": 96},
        "output_dir": "run",
        "train": {"mixed_precision": "bf16", "args": TRAINING},
    }
    (work / "run.json").write_text(json.dumps(settings))
    subprocess.run([REGRAFT, "train", work / "run.json"], check=True)


def tune(work):
    from regraft.run.tuning import PLAIN, WINNER, read_tuning

    root = work / "run"
    for folder in ("tuned", ".regraft/tune-v1", ".regraft/scores-v1"):
        shutil.rmtree(root / folder, ignore_errors=True)
    minutes = timed([REGRAFT, "tune", root, "--domain", work / "held-out.jsonl"]).seconds / 60  # It passed the gate.
    tuning = read_tuning(root)
    for row in (*tuning.trial_rows(), *tuning.reported_rows()):
        print("; ".join(f"{column}: {cell}" for column, cell in row.items()))
    loss = {name: scores["domain_loss"].value for name, scores in tuning.reported.items()}
    kept, plain = (loss["instruct"] - loss[name] for name in (WINNER, PLAIN))
    failures = tuning.trials[0].gate_failures
    return [
        ("the plain graft fails the gate", "; ".join(failures) or "it passes", bool(failures)),
        ("the winner keeps 75% of its gain in domain loss", f"{kept:.3f} of {plain:.3f}", kept >= 0.75 * plain > 0),
        ("in at most 15 minutes", f"{minutes:.1f}", minutes <= 15),
    ]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--work", type=Path, default=Path("runs/tune"), help="needs 8 GB")
    folder = parser.parse_args().work.resolve()
    folder.mkdir(parents=True, exist_ok=True)
    if not (folder / "train.jsonl").exists():
        write_corpus(folder)
    train(folder)
    report_targets(tune(folder))
