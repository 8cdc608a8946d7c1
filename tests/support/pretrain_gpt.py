"""Stands in for Megatron's pretrain_gpt.py: its log lines, its resuming, and its files in their order.

FATE is `fail:RANK:STEP` (once) or `quit:STEP`. test_megatron_core.py holds the format against the real writer.
"""

import argparse
import os
import sys
import time
import warnings
from pathlib import Path

import torch
import torch.distributed.checkpoint as dcp

ARGUMENTS = {
    "num_layers": 2,
    "num_attention_heads": 4,
    "group_query_attention": True,
    "num_query_groups": 2,
    "ffn_hidden_size": 48,
    "max_position_embeddings": 64,
    "rotary_base": 10000,
    "swiglu": True,
}
SHAPES = {
    "embedding.word_embeddings.weight": (32, 32),
    "decoder.final_layernorm.weight": (32,),
    "decoder.layers.self_attention.linear_qkv.layer_norm_weight": (2, 32),
    "decoder.layers.self_attention.linear_qkv.weight": (2, 64, 32),
    "decoder.layers.self_attention.linear_proj.weight": (2, 32, 32),
    "decoder.layers.mlp.linear_fc1.layer_norm_weight": (2, 32),
    "decoder.layers.mlp.linear_fc1.weight": (2, 96, 32),
    "decoder.layers.mlp.linear_fc2.weight": (2, 32, 48),
}


def save(root, step, **arguments):
    folder = root / f"iter_{step:07d}"
    torch.manual_seed(0)
    tensors = {name: 0.02 * torch.randn(shape) + step * 1e-4 for name, shape in SHAPES.items()}
    with warnings.catch_warnings(action="ignore"):
        dcp.save(tensors | {"optimizer.state.exp_avg": torch.zeros(9)}, checkpoint_id=folder, no_dist=True)
    torch.save({"args": argparse.Namespace(**ARGUMENTS | arguments)}, folder / "common.pt")
    (folder / "metadata.json").write_text('{"sharded_backend": "torch_dist"}')
    (root / "latest_checkpointed_iteration.txt").write_text(str(step))
    return folder


def main():
    parser = argparse.ArgumentParser(allow_abbrev=False)
    for name in ("--train-samples", "--global-batch-size", "--save-interval", "--lr-decay-samples"):
        parser.add_argument(name, type=int)
    parser.add_argument("--load", type=Path)
    args, fate = parser.parse_known_args()[0], os.environ.get("FATE")
    torch.distributed.init_process_group("gloo")
    rank, last = torch.distributed.get_rank(), args.train_samples // args.global_batch_size
    tracker, met = args.load / "latest_checkpointed_iteration.txt", args.load / "met"
    for step in range(int(tracker.read_text()) + 1 if tracker.exists() else 1, last + 1):
        torch.distributed.barrier()
        if fate == f"fail:{rank}:{step}" and not met.exists():
            met.touch()
            sys.exit(3)
        torch.distributed.barrier()
        if fate == f"quit:{step}":
            break
        time.sleep(0.3)
        if rank == torch.distributed.get_world_size() - 1:
            print(
                f" [2026-01-01 00:00:00.0] iteration {step:8d}/{last:8d} | consumed samples: {step * 4:12d} | "
                "learning rate: 1.0E-03 | lm loss: 1.050000E+01 | loss scale: 1.0 | number of nan iterations:   0 |"
            )
        if rank == 0 and not step % args.save_interval:
            save(args.load, step, lr_decay_samples=args.lr_decay_samples)
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main()
