"""Does configs/documents.yaml teach a model its documents? `make bench-knowledge`.

With --documents and --questions it runs on your own. A rerun does only what is left.
"""

import argparse
import json
import subprocess
from pathlib import Path

from benchmarks.almanac import write_almanac
from benchmarks.manual import write_manual
from benchmarks.quality import INSTRUCT
from benchmarks.timing import REGRAFT, report_targets

RECIPE = Path(__file__).parents[1] / "configs/documents.yaml"
COLUMNS = ("knowledge", "made_up", "instructions", "stops", "general_loss")


class Bench:
    def __init__(self, work, documents, questions, generator):
        self.work, self.documents, self.questions, self.generator = work, documents, questions, generator

    def flags(self, name, settings):
        given = {"data.train": str(self.documents), "output_dir": str(self.work / name)}
        given |= ({"synthesize.model": self.generator} if self.generator else {}) | settings
        return [RECIPE, *(f"--set={key}={json.dumps(value)}" for key, value in given.items())]

    def scores(self, name, model, *flags):
        """By model. `model` makes the folder, unless the scores are there already."""
        if not (stored := self.work / f"{name}.json").exists():
            knowledge = f"--set=evaluate.knowledge.documents={json.dumps(str(self.documents))}"
            command = [REGRAFT, "evaluate", model(), "--questions", self.questions, knowledge, "--json", *flags]
            stored.write_bytes(subprocess.check_output(command))
        first, *references = json.loads(stored.read_text())
        return {name: first["metrics"]} | {each["model"]: each["metrics"] for each in references}

    def recipe(self, name, settings, *flags):
        def best():
            subprocess.run([REGRAFT, "run", *self.flags(name, settings)], check=True)
            return self.work / name / "best"

        return self.scores(name, best, *flags)

    def raw_documents(self):
        """The recipe without its texts, for as many tokens, and with no search."""
        summary = json.loads(subprocess.check_output([REGRAFT, "data", *self.flags("seed-0", {}), "--json"]))
        budget = {"train.tokens": round(summary["epochs"] * summary["tokens"]), "train.args.num_train_epochs": None}
        asked = {"evaluate.questions": str(self.work / "seed-0/synthetic/questions.jsonl")}
        plain = {"synthesize.times": 0, "tune": None, "evaluate.gate": {}}
        return self.recipe("raw documents", plain | budget | asked)

    def trained_directly(self):
        """On the recipe's own texts and replay, with no graft."""
        name, written = "instruct, trained directly", self.work / "seed-0/synthetic"
        settings = {"model": {"base": INSTRUCT, "instruct": None}, "synthesize": None, "evaluate": None, "tune": None}
        settings["data.train"] = [str(self.documents), str(written / "texts.jsonl")]
        settings["data.replay"] = {"share": 0.35, "corpus": str(written / "replay.jsonl")}

        def last():
            subprocess.run([REGRAFT, "train", *self.flags(name, settings)], check=True)
            return max((self.work / name).glob("checkpoint-*"), key=lambda each: int(each.name.split("-")[1]))

        return self.scores(name, last)


def main(bench, seeds):
    table = bench.recipe("seed-0", {}, "--template-from", INSTRUCT)
    for seed in range(1, seeds):
        table |= bench.recipe(f"seed-{seed}", {"synthesize.seed": seed, "train.args.seed": seed})
    table |= bench.raw_documents() | bench.trained_directly()
    print("| model", *COLUMNS, sep=" | ", end=" |\n")
    for name, metrics in table.items():
        print(
            f"| {name}",
            *(f"{metrics[each]['value']:.3f}" if each in metrics else "" for each in COLUMNS),
            sep=" | ",
            end=" |\n",
        )
    targets = []
    for name in (f"seed-{seed}" for seed in range(seeds)):
        knows = table[name]["knowledge"]["value"]
        keeps = table[name]["instructions"]["value"] / table["instruct"]["instructions"]["value"]
        targets.append((f"{name} answers two thirds", f"{knows:.0%}", knows >= 2 / 3 - 1e-9))
        targets.append((f"{name} keeps 90% of Instruct's instructions", f"{keeps:.0%}", keeps >= 0.9 - 1e-9))
    return targets


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--work", type=Path, default=Path("runs/knowledge"), help="needs 12 GB")
    parser.add_argument("--documents", type=Path, help="a folder; left out: 48 invented facts")
    parser.add_argument("--questions", type=Path, help="JSONL, as for evaluate.questions")
    parser.add_argument("--manual", action="store_true", help="a page of this machine's `man`, in place of the facts")
    parser.add_argument("--generator", help="a folder or a hub id, in place of the recipe's")
    parser.add_argument("--seeds", type=int, default=3)
    given = parser.parse_args()
    if bool(given.documents) != bool(given.questions):
        parser.error("give --documents and --questions together")
    (folder := given.work.resolve()).mkdir(parents=True, exist_ok=True)
    inputs = (given.documents or folder / "documents").resolve(), (given.questions or folder / "asked.jsonl").resolve()
    if not given.documents:
        (write_manual if given.manual else write_almanac)(*inputs)
    report_targets(main(Bench(folder, *inputs, given.generator), given.seeds))
