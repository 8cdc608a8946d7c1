"""Configs for the benchmarks that train."""

import json
from pathlib import Path

MODEL = "HuggingFaceTB/SmolLM2-135M"
TEXT = Path(__file__).parents[1] / "configs/demo/handbook.txt"


def write_config(folder, model, length, arguments, **train):
    folder.mkdir(parents=True)
    settings = {
        "model": {"base": str(model)},
        "data": {"train": str(TEXT.resolve()), "max_length": length},
        "output_dir": "run",
        "train": {"device": "cpu", "retries": 0, "args": arguments, **train},
    }
    (folder / "run.json").write_text(json.dumps(settings))
    return folder / "run.json"
