"""Checks the predicted GPU memory without a GPU: against a trace of the built-in trainer's step, and against torchtune.

The trace runs the real model, adapter, loss and optimizer on tensors that have shapes and no values. It counts what
torch would allocate, so the prediction is taken without CUDA's own memory. torchtune's figures are compared with the
whole prediction.
"""

import json
import tempfile
from dataclasses import replace
from pathlib import Path

import torch
import transformers
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.distributed._tools.mem_tracker import MemTracker

from benchmarks.timing import report_targets
from regraft.train.builtin.lora import LoraSettings
from regraft.train.builtin.loss import ChunkedLoss
from regraft.train.builtin.model import with_adapter
from regraft.train.checks.model_size import measure_model
from regraft.train.estimates.memory import CUDA_CONTEXT, predict_memory
from regraft.train.estimates.workload import Workload
from tests.support.shapes import LLAMA_8B, QWEN_8B

# The dtype of the weights, the adapter, gradient checkpointing, the micro-batch and the sequence length.
CASES = {
    "full, fp32 weights": (torch.float32, None, False, 1, 2048),
    "full, fp32 weights, checkpointing": (torch.float32, None, True, 4, 2048),
    "full, bf16 weights": (torch.bfloat16, None, False, 2, 2048),
    "full, bf16 weights, checkpointing": (torch.bfloat16, None, True, 2, 8192),
    "LoRA": (torch.bfloat16, LoraSettings(), False, 2, 2048),
    "LoRA, checkpointing": (torch.bfloat16, LoraSettings(rank=32), True, 2, 1024),
    "LoRA, checkpointing, long": (torch.bfloat16, LoraSettings(), True, 4, 8192),
}
# From torchtune's README: Llama 3.1 8B on an RTX 4090, with 2 × 2,048 packed tokens and gradient checkpointing.
TORCHTUNE_GIB = {"LoRA": 16.2, "QLoRA": 7.4}
TORCHTUNES_LORA = LoraSettings(rank=8, targets=["q_proj", "v_proj", "o_proj", "mlp"])


class Tracker(MemTracker):
    """Only the total is wanted. The hooks that sort it by module are slow, and fail on a frozen weight."""

    def _track_module_params_and_buffers(self, module, install_grad_hooks=True):
        return super()._track_module_params_and_buffers(module, install_grad_hooks=False)

    def _pre_fw_hook(self, *_):
        pass

    _post_fw_hook = _pre_bw_hook = _post_bw_hook = _pre_fw_hook


def traced_peak(config, dtype, lora, checkpointing, micro_batch, length):
    """The most bytes that are allocated at once in the last micro-batch of a step, with two documents in each row."""
    labels = torch.ones(micro_batch, length, dtype=torch.long)
    positions = torch.arange(length // 2).repeat(micro_batch, 2)
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(**config), dtype=dtype)
        model = with_adapter(model, lora, [], under_autocast=True) if lora else model
    if checkpointing:
        model.gradient_checkpointing_enable()
    fake = FakeTensorMode(allow_non_fake_inputs=True)
    with fake:
        for module in model.modules():
            for name, weight in module.named_parameters(recurse=False):
                values = torch.empty(weight.shape, dtype=weight.dtype)
                setattr(module, name, torch.nn.Parameter(values, weight.requires_grad))
            for name, buffer in module.named_buffers(recurse=False):
                setattr(module, name, torch.empty(buffer.shape, dtype=buffer.dtype))
    trained = [weight for weight in model.train().parameters() if weight.requires_grad]
    optimizer, tracker = torch.optim.AdamW(trained, fused=True), Tracker()
    tracker.track_external(model, optimizer)
    with ChunkedLoss(model).of(labels), fake, tracker:  # The labels need values, so they are read first.
        for weight in trained:
            weight.grad = torch.zeros_like(weight)
        optimizer.step()  # Its state now exists, and the gradients stand for an earlier micro-batch's.
        with torch.autocast("cpu", torch.bfloat16):
            loss = model(input_ids=labels, labels=labels, position_ids=positions, use_cache=False).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(trained, 1.0)
        optimizer.step()
    return max(kinds["Total"] for kinds in tracker.get_tracker_snapshot("peak").values())


def workload(config, dtype, lora, checkpointing, micro_batch, length):
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(config))
        model = measure_model(folder, lora=lora)
    return Workload(
        model=model,
        zero_stage=0,
        processes=1,
        world_size=1,
        on_gpu=True,
        weight_bytes=dtype.itemsize,
        mixed_precision=True,
        optimizer="adamw",
        offload_optimizer=False,
        offload_weights=False,
        gathers_weights=True,
        micro_batch=micro_batch,
        sequence_length=length,
        checkpointing=checkpointing,
        accumulates=True,
        rounds_pinned=False,
        adapter=lora is not None,
    )


def compared(name, predicted, found, limit):
    error = predicted / found - 1
    return (
        f"{name}: within {limit:.0%}",
        f"{predicted / 1e9:.1f} GB for {found / 1e9:.1f} GB, {error:+.1%}",
        abs(error) <= limit,
    )


def main():
    rows = []
    for model, config in (("Llama 3.1 8B", LLAMA_8B), ("Qwen3-8B", QWEN_8B)):
        for name, case in CASES.items():
            predicted = predict_memory(workload(config, *case)).gpu - CUDA_CONTEXT
            rows.append(compared(f"{model}, {name}", predicted, traced_peak(config, *case), 0.1))
            print(*rows[-1][:2], flush=True)
    theirs = workload(LLAMA_8B, torch.bfloat16, TORCHTUNES_LORA, True, 2, 2048)
    for name, published in TORCHTUNE_GIB.items():
        predicted = predict_memory(replace(theirs, quantized=name == "QLoRA")).gpu
        rows.append(compared(f"torchtune's {name}", predicted, published * 2**30, 0.2))
    report_targets(rows)


if __name__ == "__main__":
    main()
