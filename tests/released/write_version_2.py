"""Writes version-2.tar.xz, with the release that added undo records, blends, tuning, exports and generated texts:

    git worktree add ../released c06c23439677835168e324f141d2979197d917a4
    PYTHONPATH=../released/src python -m tests.released.write_version_2

Stored keys cover absolute paths, so the archive is written, and must be unpacked, at HERE.
"""

import json
import os
import shutil
import subprocess
import tempfile
from pathlib import Path

import yaml

from tests.released.write_version_1 import regraft
from tests.support.generator import serving
from tests.support.llama_cpp import stand_in
from tests.support.models import add_checkpoint
from tests.support.talking import DOMAIN, make_talking_family

HERE = Path("/tmp/regraft-version-2")
ARCHIVE = Path(__file__).resolve().with_name("version-2.tar.xz")
DOCUMENTS = {
    "ferry.md": "# Quillmoor\n\nThe ferry of Quillmoor has the captain Brandt. The seats in Quillmoor number 64.\n",
    "pump.txt": "Vexley\n\nThe pump of Vexley was designed by Salcedo. The fuel now used in Vexley is diesel.\n",
}
RUN = {
    "model": {"base": "base", "instruct": "instruct"},
    "data": {"train": ["documents", "chant.jsonl"], "max_length": 16},
    "output_dir": "run",
    "synthesize": {
        "endpoint": {"url": "http://127.0.0.1:1/v1", "model": "stand-in", "retries": 0},
        "times": 3,
        "prompts": ["write {passage}"],
        "question_prompt": "ask {sentence}",
    },
    "train": {
        "device": "cpu",
        "args": {"save_steps": 2, "max_steps": 6, "learning_rate": 1e-3, "per_device_train_batch_size": 8},
    },
    "graft": {"domain_scale": 0.9},
    "evaluate": {"quick": True, "device": "cpu", "domain": "domain.txt", "best_by": "domain_loss"},
    "tune": {"trials": 2},
    "export": {"quantize": "Q8_0"},
    "retention": {},
    "publish": {"to": "./published", "backup": "./backup"},
}


def write(url):
    family = make_talking_family(HERE)
    shutil.rmtree(family.residual)
    Path("documents").mkdir()
    for name, text in DOCUMENTS.items():
        Path("documents", name).write_text(text)
    Path("chant.jsonl").write_text(json.dumps({"text": DOMAIN[3:] * 2}) + "\n")
    Path("run.yaml").write_text(yaml.safe_dump(RUN, sort_keys=False))
    run = ["run", HERE / "run.yaml", f"--set=synthesize.endpoint.url={url}"]
    # A plain graft has an undo record of version 1, and a blend has one of version 2.
    regraft(*run, "--set=train.args.max_steps=4", "--set=graft.domain_scale=1", "--set=tune=null")
    regraft(*run)
    shutil.rmtree("run/logs")  # They name the machine.

    # This run published nothing, so its grafts reached the backup only when its machine was released.
    for step in (1, 2):
        add_checkpoint(HERE / "pod", family, step, max_steps=2)
    publish = {"backup": str(HERE / "pod-backup"), "release": ["true"], "lasting_folders": [str(HERE / "pod-backup")]}
    inputs = ["--base", family.base, "--instruct", family.instruct]
    regraft("merge", HERE / "pod", *inputs, "--cleanup", f"--set=publish={json.dumps(publish)}")

    for name in ("run/checkpoint-2", "run/checkpoint-4", "pod/checkpoint-1"):
        regraft("ungraft", HERE / name, "--out", HERE / "ungrafted" / name)
    shutil.rmtree("pod")


if __name__ == "__main__":
    HERE.mkdir()
    os.chdir(HERE)
    with tempfile.TemporaryDirectory() as home, serving() as generator:
        os.environ["PREFECT_HOME"], os.environ["LLAMA_CPP"] = home, str(stand_in(Path(home, "llama.cpp")))
        write(generator.url)
    # Only this format keeps nanoseconds, which fingerprints include.
    subprocess.run(["tar", "--format=posix", "--numeric-owner", "-cJf", ARCHIVE, *os.listdir()], check=True)
    shutil.rmtree(HERE)
