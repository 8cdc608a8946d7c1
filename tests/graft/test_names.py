import copy

import pytest
import torch
import transformers

from regraft import graft_checkpoint
from tests.support.models import SIZES, assert_same, build, expected_graft, load_whole, make_family, rewrite, weights

EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 16}
ROUTED = {"n_routed_experts": 4, "n_group": 1, "topk_group": 1, "first_k_dense_replace": 1, **EXPERTS}
LINEAR = {
    "layer_types": ["linear_attention", "full_attention"],
    **dict.fromkeys(("head_dim", "linear_key_head_dim", "linear_value_head_dim"), 8),
    **dict.fromkeys(("linear_num_key_heads", "linear_num_value_heads"), 2),
}
VISION = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
VISION |= {"image_size": 8, "patch_size": 4}
QWEN_VISION = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 32}
CAUSAL = {
    "llama": {"tie_word_embeddings": True},
    "gpt2": {"tie_word_embeddings": True},
    "opt": {"tie_word_embeddings": True, "ffn_dim": 16, "word_embed_proj_dim": 32},
    "bloom": {"tie_word_embeddings": True},
    "gpt_neox": {},
    "falcon": {},
    "phi3": {},
    "olmo2": {},
    "qwen2": {},
    "qwen3": {"head_dim": 8},
    "gemma2": {"tie_word_embeddings": True, "head_dim": 8},
    "mamba": {"tie_word_embeddings": True},
    "mamba2": {"num_heads": 8, "head_dim": 8, "n_groups": 1, "state_size": 8},
    "jamba": {"num_experts": 2, "attn_layer_period": 2, "attn_layer_offset": 1, "use_mamba_kernels": False},
    "mixtral": {"num_local_experts": 4, **EXPERTS},
    "qwen3_moe": {"num_experts": 4, **EXPERTS},
    "gpt_oss": {"num_local_experts": 4, "head_dim": 8, **EXPERTS},
    "granitemoe": {"num_local_experts": 4, **EXPERTS},
    "glm4_moe": ROUTED,
    "deepseek_v3": {"q_lora_rank": 8, "kv_lora_rank": 8, "num_key_value_heads": 4, **ROUTED},
    "qwen3_5_text": LINEAR,
}
OTHERS = {
    "Gemma3": {"text_config": SIZES | {"head_dim": 8}, "vision_config": VISION, "mm_tokens_per_image": 4},
    "Llava": {"text_config": SIZES | {"model_type": "llama"}, "vision_config": VISION},
    "Qwen3_5": {"text_config": SIZES | LINEAR, "vision_config": QWEN_VISION},
    "Qwen3_5Moe": {"text_config": SIZES | LINEAR | EXPERTS | {"num_experts": 4}, "vision_config": QWEN_VISION},
    "T5": {"vocab_size": 32, "d_model": 32, "d_kv": 8, "d_ff": 16, "num_layers": 1, "num_heads": 2},
    "Bart": {"vocab_size": 32, "d_model": 16, "encoder_layers": 1, "decoder_layers": 1},
}


def tiny(architecture):
    if architecture in CAUSAL:
        return build(architecture, **CAUSAL[architecture])
    config = getattr(transformers, f"{architecture}Config")(**copy.deepcopy(OTHERS[architecture]))
    return getattr(transformers, f"{architecture}ForConditionalGeneration")(config)


@pytest.mark.parametrize("in_memory", ["residual", "checkpoint"])
@pytest.mark.parametrize("architecture", [*CAUSAL, *OTHERS])
def test_names_in_memory_meet_names_on_disk(tmp_path, out, architecture, in_memory):
    model = tiny(architecture)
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


@pytest.mark.parametrize("stored", [False, True])
@pytest.mark.parametrize("architecture", ["Qwen3_5", "Qwen3_5Moe"])
def test_a_multimodal_base_that_was_trained_as_a_language_model(tmp_path, out, architecture, stored):
    family = make_family(tmp_path, tiny(architecture))
    ours, base, instruct = (
        transformers.AutoModelForCausalLM.from_pretrained(folder)
        for folder in (family.checkpoint, *family.pair.values())
    )
    ours.save_pretrained(tmp_path / "trained")
    donors = {"residual": family.residual} if stored else family.pair
    graft_checkpoint(tmp_path / "trained", out, **donors, save_dtype="fp32")
    for name, tensor in transformers.AutoModelForCausalLM.from_pretrained(out).state_dict().items():
        torch.testing.assert_close(
            tensor, ours.state_dict()[name] - base.state_dict()[name] + instruct.state_dict()[name]
        )
