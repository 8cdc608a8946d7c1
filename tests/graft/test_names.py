import json
import shutil

import pytest
import torch
import transformers

from regraft import RegraftError, graft_checkpoint
from tests.support.architectures import tiny
from tests.support.models import assert_same, edit_json, expected_graft, load_whole, make_family, rewrite, weights


@pytest.mark.parametrize(
    "prefix", ["module.", "_orig_mod.", "module._orig_mod.", "_orig_mod.module.", "model.", "base_model.model."]
)
def test_wrapper_prefixes_are_dropped(family, graft, out, prefix):
    expected = expected_graft(family.checkpoint, **family.pair)
    rewrite(family.checkpoint, lambda t: {prefix + name: tensor for name, tensor in t.items()})
    graft()
    assert_same(weights(out), expected)


def test_a_multi_token_head_that_the_trainer_dropped_comes_from_the_instruct_model(family, graft, out):
    head = "mtp.layers.0.fc.weight"
    rewrite(family.base, lambda t: t.update({head: torch.ones(4, 4)}))
    rewrite(family.instruct, lambda t: t.update({head: torch.full((4, 4), 2.0)}))
    graft()
    assert weights(out)[head].eq(2).all()
    assert f"carried over from the instruct model: {head}" in (out / "merge.log").read_text()


@pytest.mark.parametrize("stored", [False, True])
@pytest.mark.parametrize("architecture", ["Qwen3_5", "Qwen3_5Moe"])
def test_a_multimodal_base_that_was_trained_as_a_language_model(tmp_path, out, architecture, stored):
    family = make_family(tmp_path, tiny(architecture))
    ours, base, instruct = (
        transformers.AutoModelForCausalLM.from_pretrained(folder)
        for folder in (family.checkpoint, *family.pair.values())
    )
    ours.save_pretrained(tmp_path / "trained")
    inputs = {"residual": family.residual} if stored else family.pair
    graft_checkpoint(tmp_path / "trained", out, **inputs, save_dtype="fp32")
    for name, tensor in transformers.AutoModelForCausalLM.from_pretrained(out).state_dict().items():
        torch.testing.assert_close(
            tensor, ours.state_dict()[name] - base.state_dict()[name] + instruct.state_dict()[name]
        )


def misplace_the_tower(tensors):
    return {name.replace("model.visual.", "model.language_model.visual."): each for name, each in tensors.items()}


@pytest.mark.parametrize("misplaced", [["checkpoint"], ["checkpoint", "base"], ["checkpoint", "base", "instruct"]])
@pytest.mark.parametrize("architecture", ["Qwen3_5", "Qwen3_5Moe"])
def test_a_tower_under_the_language_models_prefix_is_put_where_it_loads(tmp_path, out, cli, architecture, misplaced):
    family = make_family(tmp_path, model := tiny(architecture))
    expected = expected_graft(family.checkpoint, **family.pair)
    for role in misplaced:
        rewrite(getattr(family, role), misplace_the_tower)
    assert not graft_checkpoint(family.checkpoint, out, **family.pair).report.warnings
    assert_same(weights(out), expected)
    load_whole(out, type(model))
    cli("verify", out)


def test_a_misplaced_tower_comes_back_under_the_checkpoints_own_names(tmp_path, out, cli, merge):
    other = make_family(tmp_path / "qwen", tiny("Qwen3_5"))
    rewrite(other.checkpoint, misplace_the_tower)
    for step in (1, 2):
        folder = shutil.copytree(other.checkpoint, tmp_path / f"qwen/run/checkpoint-{step}")
        for name in ("optimizer.pt", "scheduler.pt", "rng_state.pth"):
            torch.save({}, folder / name)
        (folder / "trainer_state.json").write_text(json.dumps({"global_step": step, "max_steps": 2}))
    merge(root=tmp_path / "qwen/run", model=other.pair, retention={"undo": "exact"})
    cli("ungraft", tmp_path / "qwen/run/checkpoint-1", "--out", out)
    assert_same(weights(out), weights(other.checkpoint))


@pytest.mark.parametrize(
    ("architecture", "part"), [("Qwen3_5", "visual"), ("Gemma3", "multi_modal_projector"), ("T5", "decoder")]
)
def test_a_part_that_no_input_supplies_is_refused_and_the_pair_supplies_it(tmp_path, out, architecture, part):
    family = make_family(tmp_path, model := tiny(architecture))
    rewrite(family.checkpoint, lambda tensors: {name: each for name, each in tensors.items() if part not in name})
    for inputs in (
        {"residual": family.residual},
        family.pair | {"rules": [{"match": f"*{part}*", "keep": "checkpoint"}]},
    ):
        with pytest.raises(RegraftError, match=f"{part}.*at random"):
            graft_checkpoint(family.checkpoint, out, **inputs)
    assert not out.exists()
    graft_checkpoint(family.checkpoint, out, **family.pair)
    load_whole(out, type(model))


@pytest.mark.parametrize("change", [{"num_hidden_layers": 3}, {"attention_bias": True}])
def test_a_config_that_describes_more_than_is_stored_is_refused(family, refused, change):
    edit_json(family.checkpoint / "config.json", **change)
    refused("at random")
