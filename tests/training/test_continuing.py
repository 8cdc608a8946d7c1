"""`train.freeze` and `train.start_from`."""

import shutil

import pytest
import torch

from regraft.train.launch.starting import START
from tests.support.models import EMBEDDING, MATRIX, add_checkpoint, build, expected_graft, load_whole, save, weights

NORM = "model.norm.weight"


@pytest.mark.full
@pytest.mark.parametrize("strategy", ["single", "ddp", "zero2", "zero3"])
def test_frozen_tensors_keep_the_values_that_the_run_started_from(train, cli, config, family, tmp_path, strategy):
    settings = [f"train.strategy={strategy}", f"train.processes={1 if strategy == 'single' else 2}", "train.retries=0"]
    settings += ["train.freeze=[embed_tokens, 'layers.0.*.up_proj']", "train.start_from=checkpoint"]
    settings.append("output_dir=out[1]")  # Under ZeRO, Trainer would take this name for a glob when it resumes.
    train(config(*settings, "train.args.max_steps=2"))
    assert not (tmp_path / "out[1]" / START).exists()
    expected = expected_graft(family.checkpoint, **family.pair)
    shutil.rmtree(family.checkpoint)
    if strategy in ("single", "zero3"):  # Each resumes in its own way.
        train(config(*settings))
    last = max((tmp_path / "out[1]").glob("checkpoint-*"))
    cli("graft", last, "--out", tmp_path / "graft", "--base", family.base, "--instruct", family.instruct)
    actual = load_whole(tmp_path / "graft").state_dict()
    unchanged = {name for name in expected if torch.equal(actual[name], expected[name])}
    assert {name for name in unchanged if "norm" not in name} == {EMBEDDING, MATRIX}  # bf16 hides a norm's change.
    assert "train.freeze" in cli("preflight", config(*settings, "train.freeze=[]"), status=1)


@pytest.mark.parametrize(("pattern", "said"), [("embed_token", "embed_tokens?"), ("'*'", "every tensor")])
def test_a_pattern_that_fits_nothing_or_everything_is_refused_in_preflight(cli, config, pattern, said):
    assert said in cli("preflight", config(f"train.freeze={pattern}"), status=2)


def test_a_run_starts_from_a_checkpoint_that_was_cleaned_up(train, cli, merge, config, root, tmp_path):
    before = weights(root / "checkpoint-9")
    merge(retention={"undo": "exact"})
    assert not (root / "checkpoint-9/model.safetensors").exists()
    assert "checkpoint-100" in cli("preflight", config("train.start_from=run"))
    train(config("train.start_from=run/checkpoint-9", "train.freeze=up_proj", "train.args.max_steps=1"))
    after = weights(tmp_path / "out/checkpoint-1")
    assert torch.equal(after[MATRIX], before[MATRIX])
    assert not torch.equal(after[NORM], before[NORM])


@pytest.mark.parametrize(
    ("start", "said"),
    [
        ("nowhere", "nowhere"),
        ("wider", "is no checkpoint of"),
        ("stranger", "--allow-unrelated"),
        ("run/checkpoint-9/residued", "already grafted"),
        ("out/checkpoint-1", "belongs to this run"),
    ],
)
def test_a_wrong_start_is_refused_in_preflight(cli, merge, config, family, tmp_path, start, said):
    merge()
    save(build(hidden_size=64), tmp_path / "wider")
    save(build(seed=5), tmp_path / "stranger")
    add_checkpoint(tmp_path / "out", family, 1)
    assert said in cli("preflight", config(f"train.start_from={start}"), "--restart", status=1)


@pytest.mark.parametrize("setting", ["train.freeze=norm", "train.start_from=checkpoint", "data.replay=0.3"])
def test_a_setting_that_the_users_script_would_not_see_is_refused(cli, config, setting):
    assert setting.partition("=")[0] in cli("preflight", config("train.script=train.py", setting), status=2)
