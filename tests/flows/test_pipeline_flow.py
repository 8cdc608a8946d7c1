import json
import os
import signal

import pytest
import torch

from regraft.checkpoints.layouts.discovery import find_checkpoints
from regraft.core.process.ports import free_port
from tests.support import api
from tests.support.commands import repeated_lines, sabotage, wait_until
from tests.support.models import MATRIX, assert_same, build, expected_graft, load_whole, use_architecture, weights

ENDLESS = ("train.args.max_steps=1000000", "train.args.save_steps=1000000")


def test_the_pipeline_trains_grafts_cleans_up_and_is_not_run_twice(
    flow, flow_here, server, config, family, tmp_path, states, webhook
):
    notify, notifications = webhook(PREFECT_API_URL=server)
    path = config(
        *("retention={}", "train.price_per_hour=2", "data.validation_fraction=0.1", "train.args.save_total_limit=1"),
        *("train.args.report_to=tensorboard", "train.args.gradient_checkpointing=true", "train.args.optim=adafactor"),
    )
    path.write_text(path.read_text() + "evaluate: {quick: true}\n")
    # transformers loads this, and then refuses to save it.
    (family.base / "generation_config.json").write_text('{"temperature": 0.6, "eos_token_id": 2}')
    output, root = flow("run", path, notify).finish(), tmp_path / "out"
    assert notifications[0]["body"].startswith("training finished, at checkpoint-4; ")
    assert f"The model is in {(root / 'best').resolve()}" in output
    assert (output.count("step 4/4"), output.count("training finished")) == (1, 1)
    assert not repeated_lines(output)
    assert states(root) == {"checkpoint-2": "final", "checkpoint-4": "grafted"}
    last = root / "checkpoint-4"
    assert not torch.equal(weights(last)[MATRIX], weights(family.base)[MATRIX])
    assert_same(load_whole(last / "residued").state_dict(), expected_graft(last, **family.pair))
    assert find_checkpoints(root)[-1].scores("eval_loss").keys() == {2, 4}
    assert find_checkpoints(root)[-1].trainer_setting("save_total_limit") is None
    assert "domain_loss" in (root / "report.html").read_text()
    assert list(root.rglob("events.out.tfevents.*"))
    assert "step 4/4" in next((root / "logs").glob("training_*.log")).read_text()

    run = api.flow_run(server, root)
    assert "step 4/4" in api.log_text(server, run)
    assert any("cost" in (each["description"] or "") for each in api.artifacts(server, run, "progress"))
    assert {each["key"] for each in api.artifacts(server, run, "table")} == {"preflight", "checkpoints", "scores"}
    assert wait_until(lambda: api.events(server, "regraft.training.ended", root))[0]["payload"]["outcome"] == "finished"

    wait_until(lambda: "evaluate checkpoint-2" in api.upstream_of(server, run, "clean up checkpoint-2"), 30)
    before = {"preflight", "resolve inputs", "graft checkpoint-2", "verify checkpoint-2", "evaluate checkpoint-2"}
    assert api.upstream_of(server, run, "clean up checkpoint-2") == before
    assert api.upstream_of(server, run, "train") == {"preflight"}

    assert "training had already finished" in flow_here("run", path)
    assert len(list((root / "logs").iterdir())) == 1


@pytest.mark.parametrize(
    ("strategy", "settings"),
    [
        pytest.param("ddp", (), marks=pytest.mark.full),
        ("zero2", ("train.launcher=accelerate",)),
        pytest.param("zero3", ("train.offload=true",), marks=pytest.mark.full),
    ],
)
def test_each_strategy_trains_in_two_processes_and_its_checkpoints_are_grafted(
    train, cli, config, family, tmp_path, caplog, strategy, settings
):
    caplog.set_level("INFO")
    use_architecture(family, build(tie_word_embeddings=True))
    path = config(f"train.strategy={strategy}", "train.processes=2", "train.retries=0", *settings)
    predicted = json.JSONDecoder().raw_decode(cli("preflight", path, "--json"))[0]["predicted"]
    assert train(path) == "training finished, at checkpoint-4"
    assert "world size 2" in caplog.text
    last = find_checkpoints(tmp_path / "out")[-1]
    assert (last.process_count, last.why_not_resumable, last.is_sharded_by_zero) == (2, None, strategy != "ddp")
    assert last.own_files.keys() == last.contents.keys()
    assert sum(found.st_size for found in last.own_files.values()) == pytest.approx(
        predicted["checkpoint_bytes"], abs=1e5
    )
    cli("graft", last.path, "--out", tmp_path / "graft", "--base", family.base, "--instruct", family.instruct)
    expected = expected_graft(family.base, **family.pair)
    assert not torch.equal(load_whole(tmp_path / "graft").state_dict()[MATRIX], expected[MATRIX])

    alone = config(f"train.strategy={strategy}", "train.args.max_steps=6")
    is_sharded = strategy != "ddp"  # Otherwise it resumes alone, with the same global batch.
    assert ("saved by 2 and would be resumed by 1" in cli("preflight", alone, status=int(is_sharded))) == is_sharded


@pytest.mark.full
def test_ungathered_zero3_with_adafactor_and_the_users_own_config_is_grafted_from_its_shards(
    train, cli, config, family, tmp_path
):
    settings = dict.fromkeys(("train_batch_size", "train_micro_batch_size_per_gpu"), "auto")
    settings |= {"zero_allow_untested_optimizer": True, "zero_force_ds_cpu_optimizer": False}
    settings |= {"zero_optimization": {"stage": 3, "offload_optimizer": {"device": "cpu"}}}
    (tmp_path / "ds.json").write_text(json.dumps(settings))
    train(config("train.deepspeed_config=ds.json", "train.args.optim=adafactor", "train.retries=0"))
    pair = ["--base", family.base, "--instruct", family.instruct]
    assert "master weights" in cli("graft", tmp_path / "out/checkpoint-4", "--out", tmp_path / "graft", *pair)
    load_whole(tmp_path / "graft")


@pytest.mark.parametrize(
    "architecture",
    [pytest.param({}, marks=pytest.mark.full), {"model_type": "mixtral", "num_local_experts": 4}],
    ids=["dense", "experts"],
)
def test_killed_mid_run_and_mid_save_a_run_ends_with_the_same_weights(
    flow_here, train, config, family, tmp_path, states, architecture, monkeypatch
):
    use_architecture(family, build(**architecture, attention_dropout=0.1))
    common = ("train.args.max_steps=8", "retention={}")
    train(config(*common, "output_dir=calm"))
    monkeypatch.setenv(*sabotage(tmp_path, kill_in_step=4, kill_in_save=6).popitem())
    output = flow_here("run", config(*common))
    assert "resuming from checkpoint-2" in output
    assert "resuming from checkpoint-4" in output
    assert_same(weights(tmp_path / "out/checkpoint-8"), weights(tmp_path / "calm/checkpoint-8"))
    assert list(states(tmp_path / "out").values()) == ["final", "final", "final", "grafted"]
    assert list((tmp_path / "out/set-aside").glob("*/checkpoint-6/model.safetensors"))


@pytest.mark.full
def test_out_of_memory_halves_the_micro_batch_and_keeps_the_global_batch(train, config, tmp_path, monkeypatch):
    for name, value in sabotage(tmp_path, largest_batch=1).items():
        monkeypatch.setenv(name, str(value))
    train(config("train.retries=0"))
    setting = find_checkpoints(tmp_path / "out")[-1].trainer_setting
    assert (setting("per_device_train_batch_size"), setting("gradient_accumulation_steps")) == (1, 2)


@pytest.mark.full
def test_sigterm_saves_on_all_ranks_at_a_step_boundary(flow, config, tmp_path):
    command = flow("run", config(*ENDLESS, "train.processes=2"))
    command.wait_for("/1000000 loss")
    command.process.terminate()
    command.finish(3)
    (saved,) = find_checkpoints(tmp_path / "out")
    assert (saved.process_count, saved.why_not_resumable) == (2, None)


@pytest.mark.full
def test_when_the_flow_is_killed_the_trainer_saves_and_ends(flow, config, tmp_path):
    command = flow("train", config(*ENDLESS))
    command.wait_for("/1000000 loss")
    os.killpg(command.process.pid, signal.SIGKILL)
    command.finish(-signal.SIGKILL, linger=60)
    (saved,) = find_checkpoints(tmp_path / "out")
    assert saved.why_not_resumable is None


@pytest.mark.full
def test_a_nan_loss_fails_the_flow_at_once_and_is_not_saved(flow_here, config, tmp_path):
    output = flow_here("run", config("train.args.learning_rate=1e30", "train.args.save_steps=4"), status=1)
    assert "NaN" in output.splitlines()[-1]
    assert len(list((tmp_path / "out/logs").iterdir())) == 1
    assert not find_checkpoints(tmp_path / "out")


@pytest.mark.full
def test_two_nodes_train_together_and_only_the_first_grafts(flow, config, tmp_path, states):
    path = config("train.nodes=2", f"train.master_port={free_port()}")
    nodes = [flow("run", path, "--set", f"train.node_rank={rank}") for rank in (1, 0)]
    leader, follower = nodes[1].finish(), nodes[0].finish()
    assert "world size 2" in leader
    assert "is grafted" not in follower
    assert states(tmp_path / "out") == {"checkpoint-2": "grafted", "checkpoint-4": "grafted"}
