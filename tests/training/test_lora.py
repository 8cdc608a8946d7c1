"""`train.lora`, with the rest of the flow, and `regraft export --to adapter`."""

import json
import shutil

import peft
import pytest
import safetensors.torch
import torch
import transformers

from regraft.graft.sources import Source
from regraft.inference.models import Loader
from tests.support.architectures import tiny
from tests.support.commands import sabotage
from tests.support.lora import train_adapter
from tests.support.models import MATRIX, assert_same, build, edit_json, load_whole, use_architecture, weights

LORA = ["train.lora={rank: 4}", "train.args.learning_rate=0.01", "graft.save_dtype=fp32"]
TOKENS = torch.tensor([[1, 9, 8, 20, 7, 11]])


def adapter_in(folder):
    return safetensors.torch.load_file(folder / "adapter_model.safetensors")


def assert_is_the_graft(adapter, instruct, graft, auto_class=transformers.AutoModelForCausalLM):
    model = load_whole(instruct, auto_class).eval()
    plain, expected = model(TOKENS).logits, load_whole(graft, auto_class).float().eval()(TOKENS).logits
    assert (plain - expected).abs().max() > 1e-3
    torch.testing.assert_close(peft.PeftModel.from_pretrained(model, adapter)(TOKENS).logits, expected)


def test_an_adapter_run_is_backed_up_and_grafted_once_and_its_graft_is_exported(
    flow_here, cli, config, family, states, tmp_path
):
    root = tmp_path / "out"
    path = config(*LORA, "merge.checkpoints=last", "graft.domain_scale=0.5", "retention={}", "publish.backup=backup")
    predicted = json.loads(cli("preflight", path, "--json"))["predicted"]
    assert "1 saved, 1 grafted" in flow_here("run", path)
    assert states(root) == {"checkpoint-2": "pending", "checkpoint-4": "grafted"}
    assert not (root / "checkpoint-4/model.safetensors").exists()
    assert predicted["peak_disk_bytes"] == 2 * predicted["checkpoint_bytes"] + predicted["graft_bytes"]
    for name in ("", "checkpoint-4", "checkpoint-4/residued"):
        assert "--enable-lora" in cli("export", root / name, "--to", "adapter", "--out", tmp_path / "adapter")
        assert_is_the_graft(tmp_path / "adapter", family.instruct, root / "checkpoint-4/residued")
    cli("verify", tmp_path / "adapter")
    assert "train.lora" in cli("preflight", config(*LORA, "train.lora.rank=8", "train.args.max_steps=6"), status=1)

    # A later merge grafts the other checkpoint, and cleans it up. Its adapter still comes back, and is exported.
    before = adapter_in(root / "checkpoint-2")
    flow_here("merge", root, "--set", "merge.checkpoints=all")
    assert states(root)["checkpoint-2"] == "final"
    cli("export", root / "checkpoint-2", "--to", "adapter", "--out", tmp_path / "older")
    assert_is_the_graft(tmp_path / "older", family.instruct, root / "checkpoint-2/residued")
    cli("ungraft", root / "checkpoint-2", "--out", tmp_path / "back")
    assert_same(adapter_in(tmp_path / "back"), before)


@pytest.mark.full
@pytest.mark.parametrize("settings", [[], ["train.lora.quantize=true"], ["train.processes=2"]], ids=str)
def test_a_killed_run_ends_with_the_same_adapter(train, config, family, tmp_path, monkeypatch, settings):
    use_architecture(family, build(hidden_size=64, intermediate_size=128))  # 4-bit blocks have 64 values.
    settings = [*LORA, *settings, "data.validation_fraction=0.1", "train.args.gradient_checkpointing=true"]
    train(config(*settings, "output_dir=straight"))
    monkeypatch.setenv(*sabotage(tmp_path, kill_in_step=4).popitem())
    train(config(*settings))
    assert (tmp_path / "step").exists()
    resumed = adapter_in(tmp_path / "out/checkpoint-4")
    assert_same(resumed, adapter_in(tmp_path / "straight/checkpoint-4"))
    assert all(factor.dtype == torch.float32 and factor.any() for factor in resumed.values())


@pytest.mark.full
def test_a_lost_machines_run_is_restored_tuned_and_published(flow, cli, config, family, tmp_path):
    root, more = tmp_path / "out", ["merge.checkpoints=last", "publish={backup: backup, to: public}"]
    flow("run", config(*LORA, *more)).finish()
    shutil.rmtree(root)
    more += ["train.args.max_steps=6", "data.validation=corpus.jsonl", "evaluate={quick: true, gate: {}}"]
    assert "resuming from checkpoint-4" in flow("run", config(*LORA, *more, "tune={trials: 3, keep: 0}")).finish()
    assert (tmp_path / "public/tuned").is_dir()
    assert not (root / "checkpoint-2/residued").exists()
    cli("export", root / "tuned", "--to", "adapter", "--out", tmp_path / "adapter")
    assert_is_the_graft(tmp_path / "adapter", family.instruct, root / "tuned")


@pytest.mark.full
@pytest.mark.parametrize("architecture", ["gpt2", "qwen3_moe", "deepseek_v3", "Gemma3", "Mistral3"])
def test_other_architectures_are_adapted_grafted_and_exported(train, cli, config, family, tmp_path, architecture):
    use_architecture(family, tiny(architecture))
    train(config(*LORA, "train.args.max_steps=2"))
    last, pair = tmp_path / "out/checkpoint-2", ["--base", family.base, "--instruct", family.instruct]
    assert not any("vision" in name or "projector" in name for name in adapter_in(last))
    cli("graft", last, "--out", tmp_path / "graft", *pair, "--save-dtype", "fp32")
    cli("export", tmp_path / "graft", "--to", "adapter", "--out", tmp_path / "adapter")
    kind = "ImageTextToText" if architecture[0].isupper() else "CausalLM"
    auto_class = getattr(transformers, f"AutoModelFor{kind}")
    assert_is_the_graft(tmp_path / "adapter", family.instruct, tmp_path / "graft", auto_class)


@pytest.mark.full
def test_a_run_starts_from_an_adapter_with_an_adapter_or_with_all_weights(train, cli, config, family, tmp_path):
    train(config(*LORA, "output_dir=first", "train.args.max_steps=2"))
    first, still = tmp_path / "first/checkpoint-2", ["train.start_from=first", "train.args.learning_rate=0"]
    train(config(*LORA, *still, "output_dir=second", "train.args.max_steps=1"))
    assert_same(adapter_in(tmp_path / "second/checkpoint-1"), adapter_in(first))
    train(config(*still, "train.args.max_steps=1"))
    merged = peft.PeftModel.from_pretrained(load_whole(family.base), first).merge_and_unload().state_dict()
    torch.testing.assert_close(weights(tmp_path / "out/checkpoint-1")[MATRIX], merged[MATRIX])
    assert "rank 4" in cli("preflight", config("train.lora={}", *still, "output_dir=third"), status=1)


@pytest.mark.parametrize(
    ("setting", "said", "status"),
    [
        ("train.lora.targets=embed_tokens", "train.lora.targets", 2),
        ("train.lora.quantize=8bit", "train.lora.quantize", 2),
        ("train.lora.r=8", "train.lora", 2),
        ("train.strategy=zero3", "DDP", 2),
        ("train.from_scratch=true", "from_scratch", 2),
        ("train.script=train.py", "train.lora", 2),
        ("train.start_from=checkpoint", "Remove train.lora", 1),
    ],
)
def test_what_an_adapter_cannot_go_with_is_refused(cli, config, setting, said, status):
    assert said in cli("preflight", config(*LORA, setting), status=status)


def test_the_mean_of_adapters_of_different_ranks_and_layers_is_one_adapter(cli, family, tmp_path):
    pair = ["--base", family.base, "--instruct", family.instruct]
    train_adapter(family, target_modules=["q_proj"], use_rslora=True)
    other = shutil.move(family.checkpoint, tmp_path / "other")
    family.checkpoint.mkdir()
    train_adapter(family, target_modules=["q_proj", "up_proj"], rank_pattern={"up_proj": 2})
    blend = ["--domain-scale", "30", "--save-dtype", "fp32", "--allow-unrelated"]
    cli("graft", family.checkpoint, other, "--out", tmp_path / "graft", *pair, *blend)
    cli("export", tmp_path / "graft", "--to", "adapter", "--out", tmp_path / "adapter")
    assert_is_the_graft(tmp_path / "adapter", family.instruct, tmp_path / "graft")


def test_an_adapter_is_loaded_on_its_base_to_be_scored_or_chatted_with(family):
    merged = train_adapter(family, target_modules=["q_proj"])
    adapter = Source.locate(family.checkpoint)
    assert adapter.parameter_count() == Source.locate(family.base).parameter_count()
    assert_same(Loader("cpu").from_source(adapter).model.state_dict(), load_whole(merged).state_dict())


def test_a_graft_that_is_no_adapter_says_why_and_the_advice_works(cli, family, tmp_path):
    def export(*flags, status=0):
        pair = ["--base", family.base, "--instruct", family.instruct]
        return cli("export", family.checkpoint, "--to", "adapter", "--out", out, *pair, *flags, status=status)

    out = tmp_path / "adapter"
    assert "train.lora" in export(status=1)
    train_adapter(family, target_modules=["q_proj"], modules_to_save=["embed_tokens"])
    assert "embed_tokens" in export(status=1)
    train_adapter(family, target_modules=["q_proj"])
    assert "--scale 1" in export("--scale", "0.8", status=1)
    edit_json(family.instruct / "config.json", rope_parameters={"rope_type": "default", "rope_theta": 5e5})
    assert "--rope instruct" in export(status=1)
    assert not out.exists()
    export("--rope", "instruct")
    out = family.base
    export("--rope", "instruct", status=2)
