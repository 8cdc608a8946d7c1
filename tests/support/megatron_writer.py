"""`torchrun megatron_writer.py JOBS`: megatron-core's own parser, model and writer, on the CPU.

JOBS is a JSON list of {"argv", "world_size"} to validate, and of {"argv", "out"} to build, run and save.
"""

import contextlib
import json
import os
import sys
from pathlib import Path

os.environ["TORCHDYNAMO_DISABLE"] = "1"

import torch
from megatron.core import dist_checkpointing, parallel_state, tensor_parallel
from megatron.core.dist_checkpointing.mapping import ShardedObject
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_decoder_block_spec
from megatron.training import arguments

from regraft.core.process.gloo import let_gloo_finish_at_exit

ON_A_CPU = (
    "--transformer-impl local --use-cpu-initialization --no-persist-layer-norm --no-gradient-accumulation-fusion "
    "--moe-token-dispatcher-type allgather --no-bias-swiglu-fusion --no-bias-dropout-fusion"
)
NEEDS_A_GPU = ("--bf16", "--use-flash-attn", "--moe-grouped-gemm", "--sequence-parallel")
TOKENS = torch.arange(3, 19)[None]


def stub_the_device():
    torch.cuda.get_device_capability = lambda *_: (9, 0)
    torch.cuda.current_device = lambda: "cpu"
    torch.cuda.synchronize = lambda *_: None
    arguments.get_device_arch_version = lambda: 9
    tensor_parallel.random.CudaRNGStatesTracker.fork = lambda *_, **__: contextlib.nullcontext()


def parsed(argv, world_size):
    sys.argv, os.environ["WORLD_SIZE"] = ["pretrain_gpt.py", *argv, "--no-rope-fusion"], str(world_size)
    with contextlib.redirect_stdout(None):
        args = arguments.validate_args(arguments.parse_args())
    return args, arguments.core_transformer_config_from_args(args)


def write(argv, out, in_shards=False, engine_names=False):
    """`in_shards` stores the arguments as 0.21 does, and `engine_names` names the norms as Transformer Engine does."""
    kept = [word for word in argv if word not in NEEDS_A_GPU]
    args, config = parsed([*kept, *ON_A_CPU.split()], torch.distributed.get_world_size())
    config.moe_expert_capacity_factor = None  # No token is dropped.
    parallel_state.initialize_model_parallel(
        args.tensor_model_parallel_size,
        expert_model_parallel_size=args.expert_model_parallel_size,
        expert_tensor_parallel_size=1,
    )
    torch.manual_seed(0)
    model = GPTModel(
        config,
        get_gpt_decoder_block_spec(config, use_transformer_engine=False, normalization="RMSNorm"),
        vocab_size=128,
        max_sequence_length=args.seq_length,
        share_embeddings_and_output_weights=not args.untie_embeddings_and_output_weights,
        position_embedding_type="rope",
        rotary_base=args.rotary_base,
        parallel_output=False,
    ).eval()
    with torch.no_grad():
        for name, tensor in model.state_dict().items():
            if ("norm" in name or "expert_bias" in name) and "_extra_state" not in name:
                tensor += 0.1 * torch.randn_like(tensor)
        mask = torch.ones(16, 16, dtype=torch.bool).triu(1)[None, None]
        logits = model(TOKENS, torch.arange(16)[None], mask)

    weights, common = model.sharded_state_dict(), {"args": args, "iteration": 1}
    for each in weights.values() if engine_names else ():
        each.key = each.key.replace("mlp.linear_fc1.layer_norm_weight", "pre_mlp_layernorm.weight")
    if in_shards:
        common = {"common_state": ShardedObject("common_state", common, (1,), (0,), torch.distributed.get_rank())}
    folder = Path(out, "iter_0000001")
    folder.mkdir(parents=True, exist_ok=True)
    torch.distributed.barrier()
    dist_checkpointing.save({"model": weights, **common}, folder)
    if torch.distributed.get_rank() == 0:
        if in_shards:
            (folder / "common.pt").unlink()
        Path(out, "latest_checkpointed_iteration.txt").write_text("1")
        torch.save(logits, Path(out, "logits.pt"))
    parallel_state.destroy_model_parallel()


if __name__ == "__main__":
    jobs = json.loads(Path(sys.argv[1]).read_text())
    torch.distributed.init_process_group("gloo")
    let_gloo_finish_at_exit()
    stub_the_device()
    for job in jobs:
        (write if "out" in job else parsed)(**job)
    torch.distributed.destroy_process_group()
