"""Builds the command `torchrun … pretrain_gpt.py …`, and the files in the job's folder under `log/`."""

import re
import socket
from pathlib import Path
from typing import Any

from regraft.core.masking import may_name_a_secret
from regraft.train.launch.attempt import Attempt
from regraft.train.launch.megatron.settings import MegatronSettings

_ALWAYS = """
--use-mcore-models --disable-bias-linear --attention-dropout 0.0 --hidden-dropout 0.0 --normalization RMSNorm
--position-embedding-type rope --swiglu --no-masked-softmax-fusion --no-position-embedding --use-flash-attn
--overlap-param-gather --overlap-grad-reduce --split 100,0,0 --weight-decay 0.1 --clip-grad 0.5 --num-workers 2 --bf16
--use-distributed-optimizer --sequence-parallel --log-throughput --eval-interval 1000 --log-timers-to-tensorboard
--log-memory-to-tensorboard --group-query-attention --exit-signal-handler
"""
# Only the variables that match are recorded, because a list of the secret ones could never be complete.
_WORTH_RECORDING = re.compile(r"(CUDA|NCCL|NVTE|GLOO|OMP|UCX|TORCH|PYTORCH)_.*|(PYTHON|LD_LIBRARY_)?PATH|VIRTUAL_ENV")


def log_folder(attempt: Attempt) -> Path:
    root = attempt.job.root
    return root.parents[1] / "log" / f"{attempt.job_id}_{root.name}"


def torchrun_arguments(attempt: Attempt) -> list[str]:
    train = attempt.job.train
    options = {
        "--nproc_per_node": attempt.placement.processes,
        "--nnodes": train.nodes,
        "--node_rank": train.node_rank,
        "--master_addr": train.master_addr,
        "--master_port": attempt.port,
    }
    return _words(options)


def arguments(attempt: Attempt, inherited: dict[str, str]) -> list[str]:
    """Returns Megatron's training script and its arguments. The user's `script_args` come last, and so win."""
    job, recipe = attempt.job, attempt.job.train.megatron
    validates = any(word.startswith(("--split", "--valid-data-path")) for word in job.train.script_args)
    options = {
        "--num-layers": recipe.num_layers,
        "--hidden-size": recipe.hidden_size,
        "--ffn-hidden-size": recipe.moe_ffn_hidden_size,
        "--num-attention-heads": recipe.num_attention_heads,
        "--num-query-groups": recipe.num_query_groups,
        "--seq-length": recipe.seq_len,
        "--max-position-embeddings": recipe.seq_len,
        "--init-method-std": recipe.init_std,
        "--rotary-base": recipe.rotary_base,
        "--untie-embeddings-and-output-weights": not recipe.tie_embedding,
        "--recompute-granularity": recipe.activation_checkpoint and "selective",
        "--micro-batch-size": attempt.batch.micro,
        "--global-batch-size": recipe.global_batch_size,
        "--tensor-model-parallel-size": recipe.mp_size,
        "--pipeline-model-parallel-size": recipe.pp_size,
        **(_experts(recipe) if recipe.num_experts else {}),
        "--lr": recipe.lr,
        "--min-lr": recipe.min_lr,
        "--lr-decay-style": recipe.lr_decay_style,
        "--train-samples": recipe.train_samples,
        "--lr-warmup-samples": recipe.warmup_samples,
        "--lr-decay-samples": recipe.decay_samples,
        "--lr-wsd-decay-samples": recipe.lr_wsd_decay_tokens and max(recipe.lr_wsd_decay_tokens // recipe.seq_len, 1),
        "--save-interval": recipe.save_interval,
        "--log-interval": recipe.log_interval,
        # With no validation data, Megatron would crash at its first evaluation.
        "--eval-iters": 10 if validates else 0,
        "--data-path": recipe.data_arguments() or None,
        "--data-cache-path": recipe.data_cache_path or job.root.parents[1] / "data-cache",
        **_tokenizer(recipe),
        "--tensorboard-dir": log_folder(attempt),
        "--save": job.root,
        "--load": job.root,
        "--pretrained-checkpoint": None if attempt.resume else recipe.pretrained,
    }
    if inherited.get("WANDB_API_KEY"):
        options |= {"--wandb-project": recipe.wandb_project, "--wandb-exp-name": job.root.name}
    return [str(job.train.script), *_ALWAYS.split(), *_words(options), *job.train.script_args]


def _experts(recipe: MegatronSettings) -> dict[str, Any]:
    uses_bias = recipe.load_balancing == "dsv3"
    return {
        "--num-experts": recipe.num_experts,
        "--moe-router-topk": recipe.moe_topk,
        "--expert-model-parallel-size": recipe.ep_size,
        "--expert-tensor-parallel-size": 1,
        "--moe-grouped-gemm": True,
        "--moe-token-dispatcher-type": "alltoall",
        "--moe-router-load-balancing-type": "none" if uses_bias else recipe.load_balancing,
        "--moe-router-enable-expert-bias": uses_bias,
        "--moe-router-bias-update-rate": recipe.moe_router_bias_update_rate,
        "--moe-router-score-function": recipe.moe_router_score_function,
        "--moe-expert-capacity-factor": recipe.moe_expert_capacity_factor,
        "--moe-shared-expert-intermediate-size": recipe.num_shared_experts * recipe.moe_ffn_hidden_size or None,
    }


def _tokenizer(recipe: MegatronSettings) -> dict[str, Any]:
    if recipe.tokenizer_type != "gpt2bpe":
        return {"--tokenizer-type": "HuggingFaceTokenizer", "--tokenizer-model": recipe.tokenizer}
    folder = Path(recipe.tokenizer or "")
    return {
        "--tokenizer-type": "GPT2BPETokenizer",
        "--vocab-file": folder / "vocab.json",
        "--merge-file": folder / "merges.txt",
    }


def _words(options: dict[str, Any]) -> list[str]:
    """Returns options as a command line. True becomes a bare flag, and False and None are left out."""
    words = []
    for option, value in options.items():
        if value is not None and value is not False:
            words += [option, *map(str, [] if value is True else value if isinstance(value, list) else [value])]
    return words


def records(attempt: Attempt, env: dict[str, str]) -> dict[Path, str]:
    """Returns the text of the files that record a Megatron launch: its environment, and on node 0 its settings."""
    folder = log_folder(attempt)
    shown = (name for name in sorted(env) if _WORTH_RECORDING.fullmatch(name) and not may_name_a_secret(name))
    files = {folder / f"ENV-{socket.gethostname()}.log": "".join(f"{name}={env[name]}\n" for name in shown)}
    if attempt.job.train.node_rank == 0:
        files[folder / "launch-settings.json"] = attempt.job.train.model_dump_json(indent=2) + "\n"
    return files
