"""The lines of both walk-throughs, as they are written, in a shell, with regraft installed from a wheel or a git URL.

In this hub cache their ids stand for tiny models. Those cannot write, so the config is given the stand-in generator.
"""

import json
import os
import re
import shutil

import pytest
import torch
import yaml

from regraft import verify_output
from regraft.core.process.ports import free_port
from regraft.flows.config import overlay
from tests.support import llama_cpp
from tests.support.commands import REPOSITORY, repeated_lines
from tests.support.generator import serving
from tests.support.models import MATRIX, WORDS, load_whole, moved, save, tokenizer, weights

pytestmark = pytest.mark.full


def commands_in(page):
    return re.findall(r"^    \$ ((?:.*\\\n)*.+)", (REPOSITORY / "docs" / page).read_text(), re.MULTILINE)


@pytest.fixture
def shell(installed, start, family, tmp_path):
    """Runs lines in the folder `home`, beside `regraft up`."""
    for name, folder in (("SmolLM2-135M", family.base), ("SmolLM2-135M-Instruct", family.instruct)):
        cached = tmp_path / f"hub/models--HuggingFaceTB--{name}"
        shutil.copytree(folder, cached / "snapshots" / ("0" * 40))
        (cached / "refs").mkdir()
        (cached / "refs/main").write_text("0" * 40)
    llama_cpp.stand_in(tmp_path / "home/llama.cpp")
    trl = REPOSITORY / ".venv/trl"
    env = {"HF_HUB_CACHE": tmp_path / "hub", "HF_HUB_OFFLINE": 1, "PREFECT_HOME": tmp_path / "prefect"}
    env |= {
        "PATH": f"{installed}:{trl / 'bin'}:{os.environ['PATH']}",
        "PYTHONPATH": f"{trl}:{os.environ['PYTHONPATH']}",
    }
    env |= {} if torch.cuda.is_available() else {"ACCELERATE_USE_CPU": "true"}
    up = start(installed / "regraft", "up", "--port", port := free_port(), env=env)
    up.wait_for("ready.")
    env["PREFECT_API_URL"] = f"http://127.0.0.1:{port}/api"
    return lambda lines: start("/bin/bash", "-ec", "\n".join(lines), env=env, cwd=tmp_path / "home").finish(linger=60)


def test_the_walk_through_for_documents(shell, tmp_path):
    home, (init, *rest, more) = tmp_path / "home", commands_in("walkthrough-documents.md")
    shutil.copytree(REPOSITORY / "configs/demo/documents", home / "documents")
    with serving() as generator:
        shell([init])
        writing = {"model": None, "endpoint": {"url": generator.url, "model": "stand-in"}, "times": 4, "min_tokens": 0}
        writing |= {"prompts": ["write {passage}"], "question_prompt": "ask {sentence}"}
        tiny = {"synthesize": writing, "evaluate": {"quick": True, "gate": {}}, "data": {"max_length": 32}}
        config = home / "regraft.yaml"
        config.write_text(yaml.safe_dump(overlay(yaml.safe_load(config.read_text()), tiny)))
        first_run = next(number for number, line in enumerate(rest) if line.startswith("regraft run"))
        outputs = [shell(lines) for lines in (rest[:first_run], [rest[first_run]], rest[first_run + 1 :])]
        assert not repeated_lines(re.sub("has room for .*", "", outputs[1]))
        output = "".join(outputs)
        assert all(
            text in output for text in ("smallest GPU machine", "The best model is", "The documents do not say.")
        )
        assert (home / "runs/documents/best").resolve().name == "tuned"
        assert "Quillmoor" in (home / "runs/documents/report.html").read_text()
        assert (home / "model.gguf").read_bytes().endswith(b"Q8_0")

        (home / "documents/mill.txt").write_text("Orrow Mill\n\nOrrow Mill grinds barley for Tansy.\n")
        asked = len(generator.asked)
        shell([more])
    assert any("Orrow" in prompt for prompt, _ in generator.asked[asked:])
    load_whole(home / "runs/documents-2/best")


def test_the_walk_through_for_checkpoints(shell, family, states, tmp_path):
    (home := tmp_path / "home").joinpath("corpus").mkdir()
    (home / "corpus/train.jsonl").write_text(f"{json.dumps({'text': ' '.join(WORDS)})}\n" * 40)
    save(moved(load_whole(family.base), 0.002, 7), home / "new-instruct", tokenizer(chat=True))
    assert "0 2 * * *" in shell(commands_in("walkthrough-checkpoints.md"))
    assert states(home / "grafts") == {"checkpoint-10": "final", "checkpoint-20": "grafted"}
    assert not torch.equal(weights(home / "weights-10")[MATRIX], weights(family.base)[MATRIX].bfloat16())
    assert verify_output(home / "grafts/checkpoint-10").inputs["instruct"].location == str(home / "new-instruct")
    assert set(states(home / "runs/corpus").values()) == {"grafted"}
