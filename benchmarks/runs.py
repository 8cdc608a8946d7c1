"""Run folders for the benchmarks. Imports nothing heavy."""

import json
import os
import pickle
import zipfile


def add_training_state(folder, step):
    """The least that makes a model's folder a resumable Trainer checkpoint."""
    for name in ("optimizer.pt", "scheduler.pt", "rng_state.pth"):
        with zipfile.ZipFile(folder / name, "w") as archive:
            archive.writestr("archive/data.pkl", pickle.dumps({"step": step}))
    (folder / "trainer_state.json").write_text(json.dumps({"global_step": step}))


def without_a_server(home):
    """An environment in which a flow starts the embedded server, with its database in `home`."""
    return {name: value for name, value in os.environ.items() if not name.startswith("PREFECT_")} | {
        "PREFECT_HOME": str(home)
    }


def with_own_cache(env, folder):
    """An environment in which regraft remembers no score from earlier runs. The hub's cache stays where it is."""
    usual = os.path.join(env.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "huggingface")
    return {"HF_HOME": usual} | env | {"XDG_CACHE_HOME": str(folder)}
