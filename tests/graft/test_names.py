import pytest
import torch
import transformers

from regraft import graft_checkpoint
from tests.support.models import SIZES, assert_same, build, expected_graft, load_whole, make_family, rewrite, weights

EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 16}
ARCHITECTURES = {
    "tied llama": lambda: build(tie_word_embeddings=True),
    "gpt2": lambda: build("gpt2", tie_word_embeddings=True),
    "mixtral": lambda: build("mixtral", num_local_experts=4, **EXPERTS),
    "qwen3_moe": lambda: build("qwen3_moe", num_experts=4, **EXPERTS),
    "gemma3": lambda: transformers.Gemma3ForConditionalGeneration(
        transformers.Gemma3Config(
            text_config=SIZES | {"head_dim": 8},
            vision_config={
                "hidden_size": 16,
                "intermediate_size": 16,
                "num_hidden_layers": 1,
                "num_attention_heads": 2,
                "image_size": 8,
                "patch_size": 4,
            },
            mm_tokens_per_image=4,
        )
    ),
}


@pytest.mark.parametrize("in_memory", ["residual", "checkpoint"])
@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_names_in_memory_meet_names_on_disk(tmp_path, out, architecture, in_memory):
    model = ARCHITECTURES[architecture]()
    family = make_family(tmp_path, model)
    ours, base, instruct = (
        {name: tensor.clone() for name, tensor in load_whole(folder, type(model)).state_dict().items()}
        for folder in (family.checkpoint, family.base, family.instruct)
    )
    if in_memory == "residual":
        manifest = graft_checkpoint(family.checkpoint, out, residual=family.residual, save_dtype="fp32")
        expected = {name: ours[name] + (instruct[name] - base[name]) for name in ours}
    else:
        rewrite(family.checkpoint, lambda _: ours)
        manifest = graft_checkpoint(family.checkpoint, out, **family.pair, save_dtype="fp32")
        expected = {name: (ours[name] - base[name]) + instruct[name] for name in ours}
    assert_same(load_whole(out, type(model)).state_dict(), expected)
    assert not manifest.report.passed_through


@pytest.mark.parametrize("prefix", ["module.", "_orig_mod.", "module._orig_mod.", "_orig_mod.module."])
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
