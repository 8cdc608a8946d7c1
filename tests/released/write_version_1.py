"""Writes version-1.tar.gz, with the release that wrote version 1 of every format:

    git worktree add ../released 60bec952324dc8711f6d608324f69d83026f8d8d
    PYTHONPATH=../released/src python -m tests.released.write_version_1

Stored keys cover absolute paths, so the archive is written, and must be unpacked, at HERE.
"""

import json
import os
import random
import shutil
import subprocess
import tempfile
from pathlib import Path

import torch
import yaml

from regraft import Checkpointing
from tests.support.commands import Started
from tests.support.models import WORDS, add_checkpoint, build, load_whole, make_family, save

HERE = Path("/tmp/regraft-version-1")
ARCHIVE = Path(__file__).resolve().with_name("version-1.tar.gz")
SMALL = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
RUN = {
    "model": {"base": "base", "instruct": "instruct"},
    "data": {"train": "corpus.jsonl", "validation": "held-out.jsonl", "max_length": 16},
    "output_dir": "run",
    "train": {
        "device": "cpu",
        "args": {"save_steps": 2, "max_steps": 6, "learning_rate": 1e-4, "per_device_train_batch_size": 2},
    },
    "evaluate": {"quick": True, "device": "cpu", "gate": {"max": {"general_loss": 9}}},
    "retention": {"checkpoints": {"latest": 2}},
    "publish": {"to": "./published", "backup": "./backup"},
}


def regraft(*arguments, status=0):
    Started("regraft", *arguments).finish(status, linger=20)


def write():
    family, words = make_family(HERE, build(**SMALL)), random.Random(0)
    for name, count in (("corpus", 40), ("held-out", 4)):
        records = (json.dumps({"text": " ".join(words.choices(WORDS, k=30))}) for _ in range(count))
        Path(f"{name}.jsonl").write_text("\n".join(records) + "\n")
    Path("run.yaml").write_text(yaml.safe_dump(RUN, sort_keys=False))
    regraft("run", HERE / "run.yaml")
    shutil.rmtree("run/logs")  # They name the machine.

    shutil.rmtree(family.residual)
    regraft("extract", "--base", family.base, "--instruct", family.instruct, "--out", family.residual)
    for step in (1, 2, 3):
        add_checkpoint(HERE / "merged", family, step)
    save(build(**SMALL | {"hidden_size": 8}), HERE / "merged/checkpoint-2")
    rule = "graft.rules=[{match: '*.mlp.*', scale: 0.5}]"
    regraft("merge", HERE / "merged", "--residual", family.residual, "--set", rule, "--cleanup", status=1)

    model = load_whole(family.checkpoint)
    saver = Checkpointing(model, HERE / "loop", torch.optim.SGD(model.parameters()))
    saver.save_checkpoint(0, 1, val_loss=2.0)


if __name__ == "__main__":
    HERE.mkdir()
    os.chdir(HERE)
    with tempfile.TemporaryDirectory() as home:
        os.environ["PREFECT_HOME"] = home
        write()
    # Only this format keeps nanoseconds, which fingerprints include.
    subprocess.run(["tar", "--format=posix", "--numeric-owner", "-czf", ARCHIVE, *os.listdir()], check=True)
    shutil.rmtree(HERE)
