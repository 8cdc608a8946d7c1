"""Does a graft keep what was learned, and still follow instructions? SmolLM2-135M, on 204,800 tokens of the Bible.

The corpus is the King James Version, from Debian's `bible-kjv`. A rerun skips the training that is done.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
from itertools import groupby
from pathlib import Path

from benchmarks.timing import REGRAFT, report_targets

BASE, INSTRUCT = "HuggingFaceTB/SmolLM2-135M", "HuggingFaceTB/SmolLM2-135M-Instruct"
STEPS = 200
OUTER_TENSORS = ["*embed_tokens*", "*norm*"]  # The head is tied to the embedding.
RECIPES = {
    "grafted": [],
    "grafted, with the checkpoint's embeddings and norms": ["--keep-checkpoint", *OUTER_TENSORS],
    "grafted, with Instruct's embeddings and norms": ["--keep-instruct", *OUTER_TENSORS],
}


def write_corpus(work):
    """Every 40th chapter is held out."""
    if not shutil.which("bible"):
        sys.exit("This needs the program `bible`: apt-get install bible-kjv")
    verses = subprocess.check_output(["bible", "-f", "Gen1:1-Rev22:21"], text=True).splitlines()
    chapters = groupby(verses, lambda verse: verse.split(":")[0])
    records = [json.dumps({"text": " ".join(verse.split(" ", 1)[1] for verse in each)}) for _, each in chapters]
    (work / "held-out.jsonl").write_text("\n".join(records[20::40]))
    (work / "train.jsonl").write_text("\n".join(each for number, each in enumerate(records) if number % 40 != 20))


def train(work):
    """The base and the instruct model side by side, on a core each."""
    arguments = {"max_steps": STEPS, "save_steps": 100, "learning_rate": 1e-4, "per_device_train_batch_size": 4}
    runs = []
    for name, model in (("base", BASE), ("instruct", INSTRUCT)):
        settings = {"model": {"base": model}, "data": {"train": "train.jsonl", "max_length": 256}, "output_dir": name}
        settings["train"] = {"mixed_precision": "bf16", "args": arguments}
        (work / f"{name}.json").write_text(json.dumps(settings))
        runs.append(
            subprocess.Popen([REGRAFT, "train", work / f"{name}.json"], env={"OMP_NUM_THREADS": "1", **os.environ})
        )
    if any([run.wait() for run in runs]):  # noqa: C419  Wait for both.
        sys.exit("training failed")


def compare(work):
    checkpoint = work / f"base/checkpoint-{STEPS}"
    models = {"base": BASE, "checkpoint": checkpoint, "Instruct": INSTRUCT}
    models["Instruct, trained directly"] = work / f"instruct/checkpoint-{STEPS}"
    for number, (name, flags) in enumerate(RECIPES.items()):
        models[name] = work / f"recipe-{number}"
        subprocess.run(
            [REGRAFT, "graft", checkpoint, "--out", models[name], "--base", BASE, "--instruct", INSTRUCT, *flags],
            check=True,
        )
    options = ["--domain", work / "held-out.jsonl", "--template-from", INSTRUCT, "--json"]
    scores = dict(
        zip(models, json.loads(subprocess.check_output([REGRAFT, "evaluate", *models.values(), *options])), strict=True)
    )
    (work / "scores.json").write_text(json.dumps(scores))
    for name, each in scores.items():
        cells = (f"{key} {m['value']:.3f} ({m['low']:.3f}-{m['high']:.3f})" for key, m in each["metrics"].items())
        print(f"{name}: {', '.join(cells)}")

    def value(name, metric):
        return scores[name]["metrics"][metric]["value"]

    learned = value("base", "domain_loss") - value("checkpoint", "domain_loss")
    kept = value("Instruct", "domain_loss") - value("grafted", "domain_loss")
    share = value("grafted", "instructions") / value("Instruct", "instructions")
    report_targets(
        [
            ("the graft gains at least what the checkpoint did", f"{kept:.3f} against {learned:.3f}", kept >= learned),
            ("it keeps 95% of Instruct's instruction score", f"{share:.0%}", share >= 0.95),
        ]
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--work", type=Path, default=Path("runs/quality"), help="needs 8 GB")
    folder = parser.parse_args().work.resolve()
    folder.mkdir(parents=True, exist_ok=True)
    if not (folder / "train.jsonl").exists():
        write_corpus(folder)
    train(folder)
    compare(folder)
