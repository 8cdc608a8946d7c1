"""Tells which of Megatron's command-line arguments, saved in a checkpoint, might change what the model computes.

The lists cover megatron-core 0.17 and 0.21. An argument that is in none of them counts as harmless only while it is
unset: None, False, 0 or empty.
"""

import os
import re
from typing import Any

VARIABLE = "REGRAFT_MEGATRON_HARMLESS"

# These arguments must have these values, because the equivalent models in transformers support no others.
_REQUIRED = {
    "normalization": "RMSNorm",
    "swiglu": True,
    "position_embedding_type": "rope",
    "rope_type": "rope",
    "rotary_percent": 1,
    "softmax_type": "vanilla",
}
# The config is made from these arguments, or their effect shows in the tensors.
_READ = """
    num_layers encoder_num_layers hidden_size ffn_hidden_size num_attention_heads num_query_groups kv_channels
    group_query_attention max_position_embeddings rotary_base use_rotary_position_embeddings layernorm_epsilon
    norm_epsilon untie_embeddings_and_output_weights add_position_embedding num_experts moe_layer_freq
    moe_ffn_hidden_size moe_shared_expert_intermediate_size moe_router_topk moe_router_num_groups moe_router_group_topk
    moe_router_topk_scaling_factor moe_router_score_function moe_router_load_balancing_type
    moe_router_enable_expert_bias moe_router_pre_softmax
"""
# A name with one of these words is about data, training, precision, speed or the cluster.
_WORDS = """
    data dataset datasets dataloader tokenizer tiktoken vocab split batch samples iter iters iteration iterations seed
    train training eval validation valid lr warmup decay optimizer optim adam sgd muon lion grad grads gradient wgrad
    loss dropout init initialization finetune pretrained save load ckpt checkpoint checkpointing async replication
    log logs logging logger tensorboard wandb otel profile profiler nvtx record trace straggler inspector recorder
    exit interval inprocess ft autoresume rerun injection injector gc parallel pipeline distributed ddp fsdp fsdp2 hsdp
    sharding shards sharp nccl gloo rank ranks world comm communication overlap p2p cp gtp registration
    fp16 bf16 fp32 fp8 fp4 mxfp8 dtype precision kitchen te fusion fused fuser gemm flash backend impl triton cuda
    cpu offload offloading offloaded recompute memory workers dispatcher deepep hybridep inference rl grpo sft fim
"""
_STARTS = """
    do_ eod_ reset_ consumed_ skipped_ check_ app_tag_ logits_ pad_ sequence_packing_ moe_paged_ moe_pad_ moe_upcycling_
    moe_router_padding_ moe_router_quantile_ moe_router_qb_ moe_router_bias_update_ moe_expert_capacity_ moe_token_drop_
    qk_clip clone_scatter_ batch_invariant_ mlp_chunks_ mtp_ bert_ retriever_ biencoder_ indexer_ vision_ dino_ img_
    dsa_ csa_ gdn_ gdp_ mhc_ mamba_ mup_ yarn_ linear_ relative_attention_ output_projection_ wide_residual_
"""
# The prefixes from `mtp_` on tune a part of the model that has a switch or tensors of its own. A model that has such a
# part is refused because of that switch or those tensors.
_NAMES = """
    align_param_gather allow_ambiguous_pad_tokens apply_query_key_layer_scaling apply_wd_to_qk_layernorm
    barrier_with_L1_time chat_template classes_fraction create_all_gather_group create_separate_param_all_gather_groups
    deprecated_use_mcore_models deterministic_mode disable_msc_deprecated distribute_saved_activations
    embedding_min_norm enable_experimental enable_msc encoder_seq_length external_gpu_device_mapping
    high_priority_stream_groups hysteresis kv_cache_management_mode layer_wise_param_layout mask_factor mask_prob
    mask_type max_seq_length_per_sample max_steps max_tokens_to_oom merge_file metadata_path
    microbatch_group_size_per_vp_stage mmap_bin_files model_type moe_enable_routing_replay moe_input_jitter_eps
    moe_ncclep_zero_copy moe_use_upcycling mscale no_persist_layer_norm num_channels num_classes
    num_floating_point_operations_so_far object_storage_cache_path original_max_position_embeddings
    override_opt_param_scheduler patch_dim qk_head_dim qk_pos_emb_head_dim query_in_block_prob refit_method
    result_rejected_tracker_filename rope_scaling_factor rotary_scaling_factor sample_rate seq_length short_seq_prob
    special_tokens swin_backbone_type symmetric_ar_type tensor_metrics test_mode trust_remote_code use_gigatoken
    use_mamba_mem_eff_path use_mcore_models use_msc use_tp_pp_dp_mapping v_head_dim variable_seq_lengths
    verify_integrity
"""
_HARMLESS = re.compile(
    f"(.*_)?({'|'.join(_WORDS.split())})(_.*)?|({'|'.join(_STARTS.split())}).*|{'|'.join((_READ + _NAMES).split())}"
)


def unexplained(arguments: dict[str, Any]) -> list[str]:
    """Returns the names of the Megatron command-line arguments that might prevent an exact conversion to transformers.

    `arguments` are those saved in a checkpoint. An argument is returned if it has a value that transformers' model does
    not support, or if it is set and is not known to be harmless.
    """
    vouched = re.findall(r"\w+", os.environ.get(VARIABLE, ""))
    differing = [name for name, value in _REQUIRED.items() if arguments.get(name) not in (value, None)]
    others = sorted(name for name, value in arguments.items() if value and name not in _REQUIRED)
    return differing + [name for name in others if name not in vouched and not _HARMLESS.fullmatch(name)]
