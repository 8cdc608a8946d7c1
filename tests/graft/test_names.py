import pytest
import torch
import transformers

from regraft import graft_checkpoint
from tests.support.architectures import tiny
from tests.support.models import assert_same, expected_graft, make_family, rewrite, weights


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
