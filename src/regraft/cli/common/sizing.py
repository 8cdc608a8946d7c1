"""Chooses the settings that `regraft init` writes, from the size of the model, of the data and of the machine.

The rules run between two recipes: configs/documents.yaml, which was measured, and the usual settings for an 8B model.
"""

import math
from dataclasses import dataclass, replace
from functools import reduce
from pathlib import Path
from typing import Any

from regraft.core.errors import InputError, RegraftError, UsageError
from regraft.data.files import files_of
from regraft.flows.config import Layer, RunConfig, nested, overlay, validated
from regraft.inference.devices import LARGE, bytes_to_run
from regraft.tasks.preflight.planning import BYTES_A_TOKEN, Planner, Way, data_size, fastest
from regraft.train.builtin.lora import LoraSettings
from regraft.train.checks.model_size import measure_model
from regraft.train.estimates.cards import Machine
from regraft.train.estimates.data_size import DataSize
from regraft.train.estimates.workload import ModelSize

_SMALL_BASE = "HuggingFaceTB/SmolLM2-135M"  # The templates' own, whose size is known here so that no network is needed.
_SMALL_SIZE = ModelSize(
    134_515_008, 30, 576, 1536, 49_152, 28_311_552, 28_311_552, query_width=576, vocabulary_layers=("embed_tokens",)
)
_GPUS_GENERATOR = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
_STRONG = 3e9  # A generator of this size rewrites freely, and so is held less closely to its passage's words.
_RANK = 32  # Twice the default, since the adapter is to hold facts.
_STEPS, _FEWEST_TOKENS_A_STEP, _MOST_TOKENS_A_STEP = 2000, 384, 131_072
_SHORTEST = 384  # Packing cuts a text at the end of each sequence, which may part a question from its answer.
_STEPS_A_SAVE = 200
_MANY_TOKENS = 10_000_000  # A data file with more is trained on once.

Settings = dict[str, Any]  # By dotted key. None removes a key.


@dataclass(frozen=True)
class Sized:
    settings: Settings
    summary: str


def sized(template: Layer, home: Path, machine: Machine) -> Sized:
    """Returns the settings that fit a config to its model, its data and a machine. `home` is the config's folder."""

    def planner_with(settings: Settings) -> Planner:
        layers = (nested(key, value) for key, value in settings.items())  # The config takes None for "left out".
        request = validated(RunConfig, reduce(overlay, layers, template), home, "the config").preflight_request()
        return Planner(request, model, source.with_unwritten(request.job), [])

    config = validated(RunConfig, template, home, "the config")
    model, source = _model_of(config), _source_of(config)
    settings = _for_documents(config, model, machine) if config.synthesize else _for_data(source, machine)
    if config.synthesize:
        layers = len(model.vocabulary_layers)
        model = replace(model, frozen_parameters=model.frozen_parameters + layers * model.vocabulary * model.hidden)
    planner = planner_with(settings)
    assert planner.data
    assert planner.request.job.data
    tokens = planner.data.sequences * planner.request.job.data.max_length
    settings |= _batch(tokens * planner.request.job.number("num_train_epochs"), settings, machine)
    source = source._replace(sequences=math.ceil(source.source_tokens / settings["data.max_length"]))
    way = _best_way(planner := planner_with(settings), machine)
    settings |= _method(way, model) | _saves(way, planner.timing(way).steps)
    planner = planner_with(settings)
    way = planner.ways(machine)[0]
    return Sized(settings, f"Its strategy for training is `{way.name}`, and {planner.timing(way)}.")


def _model_of(config: RunConfig) -> ModelSize:
    if config.model.base == _SMALL_BASE:
        return _SMALL_SIZE
    try:
        return measure_model(str(config.model.base), lora=LoraSettings(rank=_RANK))
    except RegraftError as error:
        raise InputError(f"{error} `regraft init` reads the base's config.json, to fit the settings to it.") from None


def _source_of(config: RunConfig) -> DataSize:
    """Returns the size of the user's data. If it cannot be tokenised here, the files' size stands in."""
    assert config.data
    job = replace(config.job(), synthesize=None, data=config.data.model_copy(update={"replay": None}))
    try:
        if size := data_size(job, []):
            return size
    except RegraftError:  # `regraft data` names what is wrong with a file.
        pass
    files = [path for source in config.data.train for path in files_of(source)]
    tokens = sum(path.stat().st_size for path in files) // BYTES_A_TOKEN
    return DataSize(tokens, len(files), tokens // config.data.max_length)


def _for_documents(config: RunConfig, model: ModelSize, machine: Machine) -> Settings:
    """Returns the generator, the frozen tensors, and the stages that the machine has room for."""
    settings: Settings = {"train.freeze": list(model.vocabulary_layers)}
    room = machine.card.memory * max(machine.gpus // machine.nodes, 1)
    if bytes_to_run(model.parameters, None if machine.gpus else "float32") > room:
        # The base fits only in 4 bits, and so can neither write its replay nor be scored.
        settings |= dict.fromkeys(("data.replay", "evaluate", "tune"))
    elif model.parameters > LARGE:
        settings |= {"synthesize.model": config.model.instruct}
        settings |= {"synthesize.min_overlap": 0.3} if model.parameters > _STRONG else {}
    if machine.gpus:
        settings.setdefault("synthesize.model", _GPUS_GENERATOR)
        settings |= {} if "tune" in settings else {"evaluate.max_tokens": 8192, "tune.trials": 12}
    return settings


def _for_data(source: DataSize, machine: Machine) -> Settings:
    """Returns the budget, and a length that holds most conversations."""
    return {
        "train.args.max_steps": None,
        "train.args.num_train_epochs": 1 if source.source_tokens > _MANY_TOKENS else 3,
        "data.max_length": 2048 if machine.gpus else 512,
    }


def _batch(tokens: float, settings: Settings, machine: Machine) -> Settings:
    """Returns the length and the batch that make some thousands of steps of that many tokens."""
    processes = machine.gpus or 1
    a_step = max(min(_power_of_two(tokens / _STEPS), _MOST_TOKENS_A_STEP), _FEWEST_TOKENS_A_STEP) / processes
    length = settings.get("data.max_length") or max(
        min(_power_of_two(a_step / 4), 1024) if machine.gpus else 0, _SHORTEST
    )
    return {
        "data.max_length": length,
        "train.args.per_device_train_batch_size": _power_of_two(a_step / length),
        "train.args.gradient_accumulation_steps": 1,
    }


def _best_way(planner: Planner, machine: Machine) -> Way:
    """Returns the fastest way to train all weights as usual. If none fits, it returns LoRA, and else QLoRA."""
    ways = planner.ways(machine)
    usual = [way for way in ways if not (way.lighter or way.workload.offload_optimizer)]
    if way := fastest(usual) or next((way for way in ways if way.workload.adapter and way.fits), None):
        return way
    raise UsageError(
        f"{planner.request.job.base} cannot be trained on {machine}, not even with QLoRA. "
        "Name the machine that will train it, such as --gpus 1xH100, or choose a smaller base."
    )


def _method(way: Way, model: ModelSize) -> Settings:
    machine, batch = way.machine, way.batch
    # The rate falls from 2.5e-4 for 135M parameters to 2e-5 for 8B. An adapter needs about ten times as much.
    rate = min(2.5e-4 * (model.parameters / _SMALL_SIZE.parameters) ** -0.62, 2.5e-4)
    settings: Settings = {
        "train.args.learning_rate": float(f"{min(10 * rate, 1e-3) if way.workload.adapter else rate:.2g}"),
        "train.args.per_device_train_batch_size": batch.micro,
        "train.args.gradient_accumulation_steps": batch.accumulation,
    }
    settings |= {"train.args.gradient_checkpointing": True} if batch.checkpointing else {}
    settings |= {"train.device": "gpu"} if machine.gpus else {}
    settings |= {"train.nodes": machine.nodes} if machine.nodes > 1 else {}
    settings |= {"train.strategy": way.strategy} if way.workload.zero_stage else {}
    if way.workload.adapter:
        lora = {"rank": _RANK} | ({"quantize": True} if way.workload.quantized else {})
        settings |= {"train.lora": lora, "train.freeze": None, "merge.checkpoints": "last"}
    return settings


def _saves(way: Way, steps: float) -> Settings:
    """Returns how often to save: at most four times, or eight for an adapter, and in a short run only at the end."""
    saves = min(_power_of_two(steps / _STEPS_A_SAVE), 8 if way.workload.adapter else 4)
    return {"train.args.save_steps": 1 / saves if saves > 1 else None}


def _power_of_two(number: float) -> int:
    """Returns the largest power of two that is at most `number`, and at least 1."""
    return 1 << max(int(number), 1).bit_length() - 1
