"""A tiny model of each family that the tests know."""

import copy

import transformers

from tests.support.models import SIZES, build

EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 16}
ROUTED = {"n_routed_experts": 4, "n_group": 1, "topk_group": 1, "first_k_dense_replace": 1, **EXPERTS}
LINEAR = {
    "layer_types": ["linear_attention", "full_attention"],
    **dict.fromkeys(("head_dim", "linear_key_head_dim", "linear_value_head_dim"), 8),
    **dict.fromkeys(("linear_num_key_heads", "linear_num_value_heads"), 2),
}
HYBRID = {"n_groups": 1, "moe_shared_expert_intermediate_size": 16, "chunk_size": 8}
VISION = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
VISION |= {"image_size": 8, "patch_size": 4}
PIXTRAL = VISION | {"model_type": "pixtral", "head_dim": 8}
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
    "nemotron_h": {"head_dim": 8, "mamba_num_heads": 4, "mamba_head_dim": 8, "ssm_state_size": 8, **ROUTED, **HYBRID},
    "ctrl": {"tie_word_embeddings": True, "dff": 16},  # Its embedding has a name of its own.
}
OTHERS = {
    "Gemma3": {"text_config": SIZES | {"head_dim": 8}, "vision_config": VISION, "mm_tokens_per_image": 4},
    "Mistral3": {"text_config": SIZES | {"model_type": "mistral", "head_dim": 8}, "vision_config": PIXTRAL},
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
