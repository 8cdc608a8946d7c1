"""Predicts the peak memory of training.

The predictions were compared with measurements only on a CPU, and docs/performance.md has the results. Each part of the
formula that applies only to GPUs cites its source line in DeepSpeed 0.20.4's `runtime/`, torch 2.13 or transformers
5.27.1.
"""

from dataclasses import dataclass

from regraft.train.estimates.workload import Workload

_IMPORTS = 500_000_000  # torch, transformers and datasets, in each process.
_DEEPSPEED = 150_000_000
_LAUNCHER, _ZERO_LAUNCHER = 350_000_000, 530_000_000  # DeepSpeed's launcher is two processes.
_CUDA_CONTEXT = 1_000_000_000  # A guess, which no source confirms. It is counted on the GPU, and again on the host.
_SUB_GROUP = 1_000_000_000  # The most values that ZeRO-3 updates at once (zero/config.py, `sub_group_size`).


@dataclass(frozen=True)
class Memory:
    """The predicted peak memory of training, in bytes, on each GPU and on each node's host."""

    gpu: int  # On each GPU.
    gpu_fixed: int  # The part of `gpu` that no batch setting changes.
    host: int  # On each node.
    host_fixed: int


def predict_memory(workload: Workload) -> Memory:
    model, stage, processes = workload.model, workload.zero_stage, workload.processes
    device, host = _with_zero(workload) if stage else (_without_zero(workload), 0)
    # A tensor exists twice for a moment while it is gathered, or while its gradient is summed.
    if stage or model.tied_parameters:
        device += 2 * model.largest_tensor * workload.weight_bytes
    imports, whole = _IMPORTS + (_DEEPSPEED if stage else 0), model.parameters * workload.weight_bytes
    once = _ZERO_LAUNCHER if stage else _LAUNCHER if workload.world_size > 1 else 0
    if stage == 3 and workload.gathers_weights:
        once += whole  # At a gathered save, rank 0 holds the whole model on the host (engine.py:6111).
    activations = _activation_bytes(workload)
    if not workload.on_gpu:
        fixed = processes * (imports + host + device) + once
        return Memory(0, 0, fixed + processes * activations, fixed)
    # Except under ZeRO-3, each rank loads the whole model on the host before it moves to its GPU.
    on_host = processes * (imports + max(host, whole * (stage != 3)) + _CUDA_CONTEXT) + once
    # ZeRO-1 and 2 copy the rank's partition on the GPU before they offload it (zero/stage_1_and_2.py:570).
    starting = whole + _share(workload) * workload.weight_bytes if stage in (1, 2) else 0
    peak, fixed = (max(starting, device + more) + _CUDA_CONTEXT for more in (activations, 0))
    return Memory(peak, fixed, on_host, processes * (imports + host) + once)


def _share(workload: Workload) -> int:
    return workload.trained // workload.world_size


def _without_zero(workload: Workload) -> int:
    model, size = workload.model, workload.weight_bytes
    copies = 2 * model.parameters if workload.mixed_precision and size == 4 else 0  # Autocast keeps 16-bit copies.
    gradients = workload.trained * size * (2 if workload.world_size > 1 else 1)  # DDP's buckets hold a copy.
    return model.parameters * size + copies + gradients + workload.optimizer_bytes


def _with_zero(workload: Workload) -> tuple[int, int]:
    """Returns the bytes that a rank keeps on its device under ZeRO, and the bytes that it offloads to the host."""
    stage, size, share = workload.zero_stage, workload.weight_bytes, _share(workload)
    weights = workload.model.parameters * size // (workload.world_size if stage == 3 else 1)
    gradients = size * (workload.trained if stage == 1 else share)
    masters = wide_gradients = 4 * share
    state = workload.optimizer_bytes // workload.world_size - masters
    if workload.adafactor:  # Two temporaries as large as the flat vector (optimization.py:1261).
        state += 8 * min(share, _SUB_GROUP if stage == 3 else share)
    if not workload.offload_optimizer:
        device, pinned, host = gradients + masters + wide_gradients + state, [], 0
    elif stage == 3:  # zero/stage3.py:861, 1242, 1466
        device, pinned, host = 0, [gradients, masters, wide_gradients], state
    # There are buffers for the new weights and for the gradients' sum (zero/stage_1_and_2.py:575, 582, 970, 1977).
    else:
        pinned = [masters, size * share, wide_gradients, size * share * workload.accumulates]
        device, host = gradients * (stage == 1), state
    if workload.offload_weights:  # zero/stage3.py:974
        pinned.append(weights)
    else:
        device += weights
    # An older torch rounds a pinned buffer up to a power of two (ATen/core/CachingHostAllocator.h:305).
    return device, host + sum(1 << (buffer - 1).bit_length() if workload.rounds_pinned else buffer for buffer in pinned)


def _activation_bytes(workload: Workload) -> int:
    """Returns the bytes of one micro-batch's activations.

    Attention is assumed to be fused, so nothing grows with the square of the sequence length.
    """
    model, stream_bytes = workload.model, workload.weight_bytes
    value_bytes = 2 if workload.mixed_precision else stream_bytes
    # Under autocast the norms stay in fp32, each projection keeps a 16-bit copy of its input, and `grouped_mm` takes
    # the experts' own dtype (integrations/moe.py:420).
    is_autocast, inner_bytes = value_bytes < stream_bytes, stream_bytes if model.idle_parameters else value_bytes
    layer = 12 * model.hidden * (value_bytes + is_autocast) + 4 * model.active_width * inner_bytes
    layers = model.layers * model.hidden * stream_bytes + layer if workload.checkpointing else model.layers * layer
    logits = model.vocabulary * (value_bytes + 8)  # The loss keeps an fp32 log-softmax, and its gradient.
    return workload.micro_batch * workload.sequence_length * (layers + logits)
