"""Predicts how long a training step takes, and how long a model takes to read and write tokens.

On a GPU, only the share of its peak speed that training reaches comes from measurements. docs/machines.md checks the
predictions.
"""

from regraft.run.effort import ModelWork
from regraft.train.estimates.cards import PCIE, Machine
from regraft.train.estimates.workload import ModelSize, Workload

SAVE_BYTES_A_SECOND = 2e9
_EXPERTS_SHARE = 0.5  # A mixture of experts reaches this share of a dense model's utilisation.
_QUANTISED_SHARE = 0.78  # QLoRA's speed beside LoRA's, in torchtune's table.
_BETWEEN_NODES = 100e9  # Bytes a second.
_HOST_UPDATES = 2e9  # How many parameters a node's CPUs update in a second.
_SECONDS_A_LAYER = 1.5e-3  # The time that Python takes to start a layer's kernels. It limits a small model's speed.
_LOADED_A_SECOND = 1e9  # Bytes.
_STREAMING_SHARE = 0.7  # The share of a memory's bandwidth at which weights are read.
# What a CPU reads and writes beside multiplying, in bytes: for each trained parameter in a step, and for each token and
# each value of a layer's width or of the vocabulary.
_UPDATE_TRAFFIC, _TRAINING_TRAFFIC, _SAMPLING_TRAFFIC = 50, 20, 20


def start_seconds(machine: Machine) -> float:
    """Returns the time from starting the trainer to its first step."""
    return 300 if machine.gpus else 15


def utilisation(workload: Workload, machine: Machine) -> float:
    """Returns the share of the card's peak speed in bf16 that training reaches."""
    card, value_bytes = machine.card, 2 if workload.mixed_precision else workload.weight_bytes
    share = card.utilisation * (_EXPERTS_SHARE if workload.model.idle_parameters else 1)
    return share * (_QUANTISED_SHARE if workload.quantized else 1) * card.flops(value_bytes) / card.flops(2)


def step_seconds(workload: Workload, machine: Machine, accumulation: int) -> float:
    """Returns the seconds of one optimizer step, which has `accumulation` micro-batches."""
    model, stage, tokens = workload.model, workload.zero_stage, workload.micro_batch * workload.sequence_length
    # FLOPs for each token, as the published tables count them, with the whole square of attention. The backward pass
    # takes twice the forward's, but a frozen base needs no gradient for its weights.
    matrices, attention = 2 * _multiplied(model), 4 * model.layers * model.hidden * workload.sequence_length
    passes = 3 + workload.checkpointing
    flops = matrices * (passes - workload.adapter) + attention * passes
    rate = machine.card.flops(2) * utilisation(workload, machine)
    starting = model.layers * _SECONDS_A_LAYER * passes / 3 * (2 if workload.adapter else 1)
    if not machine.gpus:  # A CPU does one thing after another, and all processes share it.
        bandwidth, widths = machine.card.bandwidth * 1e9, model.layers * (model.hidden + model.active_width)
        a_batch = tokens * (flops / rate + (widths + model.vocabulary) * _TRAINING_TRAFFIC / bandwidth) + starting
        return workload.processes * (accumulation * a_batch + workload.trained * _UPDATE_TRAFFIC / bandwidth)
    computing = max(tokens * flops / rate, starting)
    whole, link = model.parameters * workload.weight_bytes, machine.card.link
    shared = workload.trained * workload.trained_bytes if workload.adapter else whole
    one_pass = shared * (1 - 1 / machine.gpus) / (min(link, _BETWEEN_NODES) if machine.nodes > 1 else link)
    # ZeRO-2 scatters the gradients of each micro-batch, and ZeRO-3 also gathers the weights twice. Those transfers
    # overlap with computing.
    each_batch, each_step = {2: (1, 1), 3: (3, 0)}.get(stage, (0, 2))
    to_host = whole / machine.gpus / PCIE
    moving = to_host * (workload.offload_optimizer + 2 * workload.offload_weights)
    updating = workload.trained / machine.nodes / _HOST_UPDATES + to_host if workload.offload_optimizer else 0
    return accumulation * (max(computing, each_batch * one_pass) + moving) + each_step * one_pass + updating


def running_seconds(work: ModelWork, model: ModelSize, machine: Machine, value_bytes: int) -> float:
    """Returns the seconds that a model takes to load, and to read and write the tokens of `work`, on one device."""
    card, size = machine.card, model.parameters * value_bytes
    a_token = 2 * _multiplied(model) / (card.flops(value_bytes) * card.utilisation)
    bandwidth, starting = card.bandwidth * 1e9 * _STREAMING_SHARE, model.layers * _SECONDS_A_LAYER / 3
    # Each step of writing reads all weights, however few replies the batch has.
    parts = (work.written * a_token, work.steps * size / bandwidth, work.steps * starting)
    writing = max(parts) if machine.gpus else sum(parts)
    sampling = work.written * model.vocabulary * _SAMPLING_TRAFFIC / bandwidth
    return work.loads * size / _LOADED_A_SECOND + work.read * a_token + writing + sampling


def _multiplied(model: ModelSize) -> int:
    """Returns how many parameters one token is multiplied by. The embedding is looked up, and not multiplied."""
    embedding = 0 if model.tied_parameters else model.vocabulary * model.hidden
    return model.parameters - model.idle_parameters - embedding


def spread(workload: Workload) -> tuple[float, float]:
    """Returns the two factors by which a predicted training time is multiplied to give its low and high estimate.

    The range is wider with offload or experts, because llm-foundry's benchmarks, on which the prediction rests, cover
    neither.
    """
    return (0.6, 2.5) if workload.offload_optimizer or workload.model.idle_parameters else (0.75, 1.6)
