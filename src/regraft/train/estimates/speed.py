"""Predicts how long a training step takes.

Only the share of a GPU's peak speed that training reaches comes from measurements. docs/planning.md checks the
predictions.
"""

from regraft.train.estimates.cards import PCIE, Machine
from regraft.train.estimates.workload import Workload

SAVE_BYTES_A_SECOND = 2e9
START_SECONDS = 300
_EXPERTS_SHARE = 0.5  # A mixture of experts reaches this share of a dense model's utilisation.
_BETWEEN_NODES = 100e9  # Bytes a second.
_HOST_UPDATES = 2e9  # How many parameters a node's CPUs update in a second.
_SECONDS_A_LAYER = 1.5e-3  # The time that Python takes to start a layer's kernels. It limits a small model's speed.


def utilisation(workload: Workload, machine: Machine) -> float:
    """Returns the share of the card's peak speed that training reaches."""
    share = machine.card.utilisation * (_EXPERTS_SHARE if workload.model.idle_parameters else 1)
    # fp32 does not use the tensor cores.
    return share if workload.mixed_precision or workload.weight_bytes == 2 else share / 8


def step_seconds(workload: Workload, machine: Machine, accumulation: int) -> float:
    """Returns the seconds of one optimizer step, which has `accumulation` micro-batches."""
    model, stage = workload.model, workload.zero_stage
    # The embedding is looked up, and not multiplied.
    embedding = 0 if model.tied_parameters else model.vocabulary * model.hidden
    multiplied = model.parameters - model.idle_parameters - embedding
    # FLOPs for each token, as the published tables count them: forward and backward, with the whole square of
    # attention.
    flops = 6 * multiplied + 12 * model.layers * model.hidden * workload.sequence_length
    rate = machine.card.tflops * 1e12 * utilisation(workload, machine)
    computing = max(workload.micro_batch * workload.sequence_length * flops / rate, model.layers * _SECONDS_A_LAYER)
    computing *= 4 / 3 if workload.checkpointing else 1
    whole, link = model.parameters * workload.weight_bytes, machine.card.link
    one_pass = whole * (1 - 1 / machine.gpus) / (min(link, _BETWEEN_NODES) if machine.nodes > 1 else link)
    # ZeRO-2 scatters the gradients of each micro-batch, and ZeRO-3 also gathers the weights twice. Those transfers
    # overlap with computing.
    each_batch, each_step = {2: (1, 1), 3: (3, 0)}.get(stage, (0, 2))
    to_host = whole / machine.gpus / PCIE
    moving = to_host * (workload.offload_optimizer + 2 * workload.offload_weights)
    updating = workload.trained / machine.nodes / _HOST_UPDATES + to_host if workload.offload_optimizer else 0
    return accumulation * (max(computing, each_batch * one_pass) + moving) + each_step * one_pass + updating


def spread(workload: Workload) -> tuple[float, float]:
    """Returns the two factors by which a predicted training time is multiplied to give its low and high estimate.

    The range is wider with offload or experts, because llm-foundry's benchmarks, on which the prediction rests, cover
    neither.
    """
    return (0.6, 2.5) if workload.offload_optimizer or workload.model.idle_parameters else (0.75, 1.6)
