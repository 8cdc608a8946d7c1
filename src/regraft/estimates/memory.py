"""Peak memory of training. It is checked on a CPU only; docs/performance.md says how well it does."""

from dataclasses import dataclass

from regraft.estimates.workload import Workload

_IMPORTS = 500_000_000  # torch, transformers and datasets, in each process.
_DEEPSPEED = 150_000_000
_LAUNCHER = 350_000_000
_CUDA_CONTEXT = 1_000_000_000  # On the GPU, and about as much again on the host.


@dataclass(frozen=True)
class Memory:
    gpu: int  # On each GPU.
    gpu_fixed: int  # The part of that which no batch setting changes.
    host: int  # On each node.
    host_fixed: int


def predict_memory(workload: Workload) -> Memory:
    model, stage, ranks = workload.model, workload.zero_stage, workload.world_size
    weights = model.parameters * workload.weight_bytes
    optimizer = workload.optimizer_bytes // (ranks if stage else 1)
    gradients = weights // (ranks if stage >= 2 else 1)
    if stage:  # ZeRO widens its share of the gradients to fp32 for the step.
        optimizer += 4 * model.parameters // ranks
    elif ranks > 1:
        gradients *= 2  # DDP's buckets hold a copy.
    if stage == 3:
        weights //= ranks
    if not stage and workload.mixed_precision and workload.weight_bytes == 4:
        weights += 2 * model.parameters  # Autocast's 16-bit copies.
    # A tensor that is gathered, or has its gradient summed, exists twice for a moment.
    device, host = 2 * model.largest_tensor * workload.weight_bytes * bool(stage or model.tied_parameters), 0
    for size, offloaded in (
        (weights, workload.offload_weights),
        (gradients, False),
        (optimizer, workload.offload_optimizer),
    ):
        host, device = (host + size, device) if offloaded else (host, device + size)
    if workload.offload_optimizer and workload.on_gpu and stage >= 2:
        device -= gradients  # They leave for the host a bucket at a time.
    host += _IMPORTS + _DEEPSPEED * bool(stage)
    launcher = _LAUNCHER * bool(stage or ranks > 1)
    activations = _activation_bytes(workload)
    if not workload.on_gpu:
        fixed = workload.processes * (host + device) + launcher
        return Memory(0, 0, fixed + workload.processes * activations, fixed)
    # Except under ZeRO-3, each rank loads the whole model on the host before it moves to its GPU.
    loading = 0 if stage == 3 else model.parameters * workload.weight_bytes
    on_host = workload.processes * (max(host, _IMPORTS + loading) + _CUDA_CONTEXT) + launcher
    return Memory(device + _CUDA_CONTEXT + activations, device + _CUDA_CONTEXT, on_host, workload.processes * host)


def _activation_bytes(workload: Workload) -> int:
    """Attention is taken to be fused, so nothing grows with the square of the sequence length."""
    model = workload.model
    value_bytes = 2 if workload.mixed_precision else workload.weight_bytes
    layer = (12 * model.hidden + 4 * model.active_width) * value_bytes
    layers = model.layers * model.hidden * value_bytes + layer if workload.checkpointing else model.layers * layer
    logits = model.vocabulary * (value_bytes + 8)  # The loss keeps an fp32 log-softmax, and its gradient.
    return workload.micro_batch * workload.sequence_length * (layers + logits)
