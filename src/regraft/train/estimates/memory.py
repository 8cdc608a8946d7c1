"""Predicts the peak memory of training.

The predictions were compared with measurements on a CPU, and with traces of a step that allocate nothing.
docs/performance.md has the results. Each part of the formula that applies only to GPUs cites its source line in
DeepSpeed 0.20.4's `runtime/`, torch 2.13 or transformers 5.27.1.
"""

from dataclasses import dataclass

from regraft.train.estimates.workload import LOGITS_AT_ONCE, Workload

_IMPORTS = 500_000_000  # torch, transformers and datasets, in each process.
_DEEPSPEED = 150_000_000
_LAUNCHER, _ZERO_LAUNCHER = 350_000_000, 530_000_000  # DeepSpeed's launcher is two processes.
# What CUDA and NCCL keep on the GPU, and CUDA on the host. These are guesses, which no source confirms.
CUDA_CONTEXT, _NCCL_BUFFERS, _CUDA_ON_HOST = 600_000_000, 400_000_000, 1_000_000_000
# With several processes or offload, buffers that no formula counts added up to a seventh to the host's measured memory.
_HOST_MARGIN = 7 / 6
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
    if stage:  # A tensor exists twice for a moment while it is gathered, or while its gradient is summed.
        device += 2 * model.largest_tensor * workload.weight_bytes
    margin = _HOST_MARGIN if workload.world_size > 1 or workload.offload_optimizer else 1
    imports, whole = _IMPORTS + (_DEEPSPEED if stage else 0), model.parameters * workload.weight_bytes
    once = _ZERO_LAUNCHER if stage else _LAUNCHER if workload.world_size > 1 else 0
    if stage == 3 and workload.gathers_weights:
        once += whole  # At a gathered save, rank 0 holds the whole model on the host (engine.py:6111).
    activations = _activation_bytes(workload)
    if not workload.on_gpu:
        fixed = processes * (imports + host + device) + once
        return Memory(0, 0, round(margin * (fixed + processes * activations)), fixed)
    # Except under ZeRO-3, each rank loads the whole model on the host before it moves to its GPU.
    on_host = processes * (imports + max(host, whole * (stage != 3)) + _CUDA_ON_HOST) + once
    # ZeRO-1 and 2 copy the rank's partition on the GPU before they offload it (zero/stage_1_and_2.py:570).
    starting = whole + _share(workload) * workload.weight_bytes if stage in (1, 2) else 0
    libraries = CUDA_CONTEXT + (_NCCL_BUFFERS if stage or workload.world_size > 1 else 0)
    peak, fixed = (max(starting, device + more) + libraries for more in (activations, 0))
    return Memory(peak, fixed, round(margin * on_host), processes * (imports + host) + once)


def _share(workload: Workload) -> int:
    return workload.trained // workload.world_size


def _without_zero(workload: Workload) -> int:
    gradients = workload.trained * workload.trained_bytes
    buckets = gradients if workload.world_size > 1 else 0  # DDP's buckets hold a copy.
    return workload.all_weight_bytes + gradients + buckets + workload.optimizer_bytes + _copies_and_sums(workload)


def _copies_and_sums(workload: Workload) -> int:
    """Returns the bytes that stay beside the weights during a pass, whatever the batch."""
    model, size = workload.model, workload.weight_bytes
    # Autocast keeps a 16-bit copy of each fp32 matrix that is multiplied.
    in_fp32 = workload.trained if workload.adapter else model.parameters * (size == 4)
    looked_up = 0 if model.tied_parameters or workload.adapter else model.vocabulary * model.hidden
    copies = 2 * max(in_fp32 - looked_up, 0) if workload.mixed_precision else 0
    if workload.adapter:  # A 4-bit matrix is unpacked for each product.
        return copies + (2 * size * model.hidden * model.active_width if workload.quantized else 0)
    # The head's new gradient exists beside the sum of the earlier ones. A tied one is then added to the embedding's.
    return copies + model.largest_tensor * size * (2 if model.tied_parameters else 1)


def _with_zero(workload: Workload) -> tuple[int, int]:
    """Returns the bytes that a rank keeps on its device under ZeRO, and the bytes that it offloads to the host."""
    stage, size, share = workload.zero_stage, workload.weight_bytes, _share(workload)
    weights = workload.model.parameters * size // (workload.world_size if stage == 3 else 1)
    gradients = size * (workload.trained if stage == 1 else share)
    masters = wide_gradients = 4 * share
    state = workload.optimizer_bytes // workload.world_size - masters
    if workload.optimizer == "adafactor":  # Two temporaries as large as the flat vector (optimization.py:1261).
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
    """Returns the bytes of one micro-batch's activations."""
    model, tokens = workload.model, workload.micro_batch * workload.sequence_length
    value_bytes = 2 if workload.mixed_precision else workload.weight_bytes
    layer, stream = _layer_bytes(workload), model.hidden * workload.weight_bytes
    kept = model.layers * (stream if workload.checkpointing else layer) + model.hidden * (4 + 3 * workload.weight_bytes)
    if workload.chunks_loss:  # A chunk's logits, and their copy in fp32.
        loss = min(tokens * model.vocabulary, LOGITS_AT_ONCE) * (4 if value_bytes == 4 else 6)
    else:  # A model's own loss keeps an fp32 log-softmax, and its gradient.
        loss = tokens * model.vocabulary * (value_bytes + 8)
    # The backward pass of a layer holds two gradients of the feed-forward's width, after the loss has freed its own.
    backward = (layer if workload.checkpointing else 0) + 2 * model.active_width * value_bytes
    return tokens * kept + max(loss, tokens * backward)


def _layer_bytes(workload: Workload) -> int:
    """Returns the bytes that one layer keeps of one token for the backward pass.

    Attention is taken to be fused, so only its mask grows with the length of the sequence.
    """
    model, stream_bytes = workload.model, workload.weight_bytes
    value_bytes = 2 if workload.mixed_precision else stream_bytes
    # A norm keeps its input in fp32 and, if its own weight is trained, its result.
    norm_bytes = 4 + (0 if workload.adapter else stream_bytes)
    normalised = 2 * model.hidden + (model.query_width + model.key_width if model.has_head_norms else 0)
    # Under autocast of fp32 weights, each of five projections keeps its own 16-bit copy of its input.
    inputs = (5 if value_bytes < stream_bytes else 2) * model.hidden
    # With a mask, transformers repeats the keys and values for every head.
    if workload.masks_attention:
        attention = 4 * model.query_width + workload.sequence_length
    else:
        attention = 2 * model.query_width + 2 * model.key_width
    # `grouped_mm` takes the experts' own dtype (integrations/moe.py:420).
    feed_forward = 4 * model.active_width * (stream_bytes if model.idle_parameters else value_bytes)
    return normalised * norm_bytes + (inputs + attention) * value_bytes + feed_forward
