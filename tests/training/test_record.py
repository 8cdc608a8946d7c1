"""A changed setting is used or refused by name, and the record says what each attempt had."""

import json
import shutil

import pytest
import torch
import transformers

from regraft.run.attempts import leading_to, read_attempts
from regraft.train.launch.installed import versions
from tests.support.models import weights

CONSTANT = ("train.args.lr_scheduler_type=constant", "train.args.logging_steps=1", "train.retries=0")


@pytest.mark.full
@pytest.mark.parametrize("strategy", ["single", "zero2"])
def test_a_new_rate_and_interval_are_used_on_resume_and_recorded(train, cli, merge, config, tmp_path, strategy):
    common, root = (*CONSTANT, f"train.strategy={strategy}"), tmp_path / "out"
    train(config(*common, "train.args.max_steps=2"))
    changed = config(*common, "train.args.learning_rate=0", "train.args.save_steps=1")
    assert "learning_rate was 0.0001, and is 0" in cli("preflight", changed)
    train(changed)
    history = json.loads((root / "checkpoint-4/trainer_state.json").read_text())["log_history"]
    assert [each["learning_rate"] for each in history] == [1e-4, 1e-4, 0, 0]
    first = weights(root / "checkpoint-2")
    assert all(torch.equal(each, first[name]) for name, each in weights(root / "checkpoint-3").items())

    attempts = read_attempts(root)
    assert [(each.from_step, each.settings["train"]["args"]["learning_rate"]) for each in attempts] == [
        (0, 1e-4),
        (2, 0),
    ]
    assert attempts[0].versions["transformers"] == transformers.__version__
    merge(root=root, publish={"to": str(tmp_path / "there")})
    early, late = ((tmp_path / f"there/checkpoint-{step}/README.md").read_text() for step in (2, 4))
    assert ("from step 2" in early, "from step 2" in late) == (False, True)
    for expected in (
        f"torch {versions(None)['torch']}",
        "learning_rate 0.0001",
        attempts[0].fingerprints["data.train"],
    ):
        assert expected in early
    assert str(tmp_path) not in late


@pytest.mark.full
def test_what_a_run_would_not_use_is_refused_by_name(train, cli, config, tmp_path):
    train(config())
    record, longer = (tmp_path / "out/regraft-run.json").read_bytes(), "train.args.max_steps=8"
    for setting in ("weight_decay=0.1", "optim=adafactor", "seed=1"):
        said = cli("preflight", config(longer, f"train.args.{setting}"), status=1)
        assert f"train.args.{setting.partition('=')[0]} was" in said
    cli("preflight", config(longer, "train.args.seed=42", "train.args.weight_decay=0"))

    shutil.copy(tmp_path / "corpus.jsonl", tmp_path / "moved.jsonl")
    assert "has changed" not in cli("preflight", config("data.train=moved.jsonl"))
    (tmp_path / "corpus.jsonl").write_text('{"text": "w1 w2 w3 w4"}\n' * 50)
    assert "data.train has changed" in cli("preflight", config(), status=1)
    shutil.copy(tmp_path / "corpus.jsonl", tmp_path / "other.jsonl")
    assert "data.train has changed" in cli("preflight", config("data.train=other.jsonl"), status=1)
    assert "nothing would be trained" in cli("preflight", config("train.args.learning_rate=1e-6"), status=1)
    cli("preflight", config("data.train=other.jsonl", longer))
    assert (tmp_path / "out/regraft-run.json").read_bytes() == record


def test_an_attempt_whose_work_was_lost_leads_to_no_checkpoint():
    attempts = [type("Attempt", (), {"from_step": step}) for step in (0, 0, 20, 10, 30)]
    assert leading_to(30, attempts) == [attempts[1], attempts[3]]
    assert leading_to(None, attempts) == [attempts[1], attempts[3], attempts[4]]
