"""What `--dry-run` prints."""

import json

import pytest

from tests.support.commands import REPOSITORY
from tests.support.models import snapshot

BIG, SMALL = {"total": 80}, {"total": 8}


@pytest.fixture
def plan(cli, config, tmp_path):
    def run(*flags, status=0):
        output = cli("train", config("train.device=auto"), "--dry-run", *flags, status=status)
        assert not (tmp_path / "out").exists()
        return output

    return run


@pytest.mark.parametrize(
    ("cards", "visible", "flags", "expected"),
    [
        ([], None, [], "single in 1 process on the CPU"),
        ([BIG], None, [], "single in 1 process on GPU 0, bf16, started by python"),
        ([BIG] * 3, None, [], "ddp in 3 processes on GPU 0,1,2, bf16, started by accelerate"),
        ([BIG] * 3, None, ["--num-gpus", 2, "--mixed-precision", "fp16"], "on GPU 0,1, fp16"),
        ([SMALL, BIG, BIG], None, ["--exclude-smallest"], "CUDA_VISIBLE_DEVICES=1,2"),
        ([SMALL, BIG, BIG], None, ["--exclude-smallest", "--gpu-ids", "0,2"], "CUDA_VISIBLE_DEVICES=0,2"),
        ([BIG] * 3, "2,GPU-00,9,1", [], "CUDA_VISIBLE_DEVICES=2,0"),
        ([BIG] * 3, "", [], "on the CPU"),
        ([BIG], None, ["--strategy", "zero3"], "zero3 in 1 process on GPU 0"),
        ([], None, ["--num-gpus", 8], "num_processes: 8"),
    ],
)
def test_gpus_and_strategy_are_chosen_as_asked(plan, gpus, monkeypatch, cards, visible, flags, expected):
    gpus(*cards)
    if visible is not None:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert expected in plan(*flags)


@pytest.mark.parametrize(
    "flags", [["--strategy", "fast"], ["--strategy", "single", "--num-gpus", 2], ["--set", "train.offload=true"]]
)
def test_a_strategy_that_cannot_be_is_refused(plan, flags):
    assert "strategy" in plan(*flags, status=2)


def test_other_arguments_go_to_the_trainer(cli, config, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    flags = ["--model", "base", "--data", "corpus.jsonl", "--output", "o", "--learning_rate", "2e-5", "--dry-run"]
    assert '"learning_rate": 0.00002' in cli("train", *flags)


def test_the_users_script_is_started_as_the_old_launcher_did(cli, config, tmp_path, monkeypatch):
    (tmp_path / "ds.json").write_text('{"zero_optimization": {"stage": 2}, // offload later\n}')
    path = config(
        "train.script=t.py", "train.script_config=t.yaml", "train.deepspeed_config=ds.json", "train.device=gpu"
    )
    monkeypatch.setenv("DAIMON_CONFIG", str(path))
    monkeypatch.setenv("VENV_DIR", "/opt/env")
    output = cli("train", "--dry-run")
    assert "/opt/env/bin/deepspeed --num_gpus=1 " in output
    assert f"{tmp_path}/t.py --deepspeed {tmp_path}/ds.json --config {tmp_path}/t.yaml" in output
    for line in ("using VENV_DIR", "ALLOC_CONF=expandable_segments:True", "PARALLELISM=false"):
        assert line in output


def test_auto_tune_keeps_the_global_batch_and_says_why(plan, gpus):
    flags = ["--auto-tune", "--set", "data.max_length=1000000", "--gradient_accumulation_steps", 8]
    flags += ["--set", "data.isolate_documents=false"]  # The mask would grow with the square of that length.
    gpus(BIG)
    assert "micro-batch 16, accumulation 1, gradient checkpointing off: this is the largest" in plan(*flags)
    gpus({"total": 80, "free": 12})
    assert "micro-batch 2, accumulation 8, gradient checkpointing off" in plan(*flags)
    gpus({"total": 80, "free": 4})
    assert "micro-batch 1, accumulation 16, gradient checkpointing on: nothing fits without" in plan(*flags)


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("demo", "single in 1"),
        ("documents", "synthesize: "),
        ("documents-8b", "zero3 in 8"),
        ("documents-24gb", '"rank": 32'),
        ("ddp", "ddp in 1"),
        ("zero3", "zero3 in 8"),
        ("h200", '"offload_optimizer"'),
    ],
)
def test_each_shipped_config_has_a_plan_on_a_machine_without_gpus(cli, gpus, tmp_path, name, expected):
    gpus()
    settings = ["--set", f"output_dir={tmp_path}", "--set", "train.auto_tune=false"]
    assert expected in cli("run", REPOSITORY / f"configs/{name}.yaml", "--dry-run", *settings)


@pytest.mark.parametrize("setting", ["deepspeed_config", "accelerate_config"])
def test_a_secret_in_a_launchers_file_is_refused_and_is_neither_shown_nor_stored(flow_here, config, tmp_path, setting):
    path = config(f"train.{setting}=theirs.json", "train.launcher=accelerate")
    harmless = {"zero_optimization": {"stage": 2}, "comet": {"experiment_key": "a1b2c3d4e5", "api_key": None}}
    (tmp_path / "theirs.json").write_text(json.dumps(harmless))
    assert "a1b2c3d4e5" in flow_here("train", path, "--dry-run")
    (tmp_path / "theirs.json").write_text(json.dumps(harmless | {"comet": {"api_key": "hush-hush-hush"}}))
    for command in (["train", "--dry-run"], ["preflight"], ["run"]):
        output = flow_here(*command, path, status=2)
        assert ("comet.api_key" in output, "hush" in output) == (True, False)
    assert not any(b"hush" in content for content in snapshot(tmp_path / "out").values())
