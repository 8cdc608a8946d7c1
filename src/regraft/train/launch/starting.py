"""Writes the weights or the adapter of `train.start_from`, from any layout, as a folder that the trainer can load."""

import shutil
from pathlib import Path

from regraft.checkpoints.layouts.discovery import find_checkpoints
from regraft.checkpoints.layouts.model_files import ADAPTER_CONFIG, CONFIG
from regraft.checkpoints.weights.compute import choose_kernel
from regraft.checkpoints.weights.recipe import verbatim
from regraft.core.errors import InputError
from regraft.core.formatting import few
from regraft.core.storage import copy_synced, require_folder
from regraft.graft.execute import execute
from regraft.graft.manifest import Report
from regraft.graft.matching import match
from regraft.graft.names import is_computed_buffer
from regraft.graft.options import GraftOptions
from regraft.graft.plan import Plan, is_adapter, trained_tensors
from regraft.graft.sources import Source, open_tensors
from regraft.graft.undo.cleaned import locate_checkpoint
from regraft.run.claim import SET_ASIDE
from regraft.run.scan import scan
from regraft.run.tuned import with_weights
from regraft.train.builtin.freezing import frozen_in
from regraft.train.builtin.lora import adapted_layers
from regraft.train.launch.job import Job

START = ".regraft/start"  # Kept under ROOT until training ends, since the earlier run may be cleaned up.
_BESIDE_THE_WEIGHTS = (CONFIG, "generation_config.json", "*.py")


def locate_start(job: Job) -> Source:
    require_folder(folder := Path(str(job.train.start_from)))
    own, root = folder.resolve(), job.root.resolve()
    if own.is_relative_to(root) and not own.is_relative_to(root / SET_ASIDE):
        raise InputError(f"{folder}: belongs to this run. To start from it, choose another output_dir.")
    if not (folder / CONFIG).exists() and find_checkpoints(folder) and (newest := with_weights(scan(folder, None))):
        folder = newest[0].checkpoint.path
    return locate_checkpoint(folder)


def _plan_weights(job: Job) -> Plan:
    """Plans copying the weights that `train.start_from` names into a folder that the trainer can load.

    Raises InputError unless their tensors have the base model's names and shapes.
    """
    source, base = locate_start(job), Source.locate(job.base)
    weights, config = source.weights(), base.model_config()
    matched = match(
        trained_tensors(source, weights, base), config, {"base": open_tensors(base, "base")}, {"base": config}
    )
    shapes = [
        {(name, tensor.shape) for name, tensor in tensors.items() if not is_computed_buffer(name)}
        for tensors in (matched.target, matched.operands["base"])
    ]
    if differing := sorted({name for name, _ in shapes[0] ^ shapes[1]}):
        raise InputError(
            f"{source.location}: is no checkpoint of {job.base}: they differ in the tensors {few(differing)}. "
            "Keep model.base as it was in that run, or correct train.start_from."
        )
    tensors = [verbatim(name, tensor) for name, tensor in matched.target.items()]
    files = {path.name: path.read_bytes() for pattern in _BESIDE_THE_WEIGHTS for path in base.folder.glob(pattern)}
    inputs, report = {"checkpoint": source.record()}, Report(read_from=weights.read_from)
    return Plan("checkpoint", {"checkpoint": source}, inputs, GraftOptions(), tensors, files, report)


def _check_adapter(job: Job, source: Source) -> None:
    """Raises InputError unless `source` is an adapter of the shape that `train.lora` describes."""
    from regraft.checkpoints.text_model import towers_of
    from regraft.graft.conversion import empty_text_model
    from regraft.graft.lora import split_adapter

    assert job.train.lora
    if not is_adapter(source, source.weights()):
        raise InputError(
            f"{source.location}: has all of its weights trained, and an adapter on top of them would not fit "
            "model.base. Remove train.lora, or start from a run that trained an adapter."
        )
    lora, (updates, whole) = job.train.lora, split_adapter(source)
    had = {(name.split(".")[-2], update.rank, update.scale) for name, update in updates.items()}
    if model := empty_text_model(Source.locate(job.base, weights=False).model_config()):
        layers = adapted_layers(model, lora, [*frozen_in(model, job.train.freeze), *towers_of(model)])
        wanted = {(name.rpartition(".")[2], lora.rank, lora.alpha_in_force / lora.rank) for name in layers}
        if whole or had != wanted or len(layers) != len(updates):
            theirs = source.json(ADAPTER_CONFIG)
            raise InputError(
                f"{source.location}: is an adapter of rank {theirs.get('r')} and alpha {theirs.get('lora_alpha')}, on "
                f"{few(sorted({kind for kind, _, _ in had}), 10)}. Give train.lora those settings to train it further, "
                "or remove train.lora to train all weights."
            )


def check_start(job: Job) -> Source:
    """Returns the checkpoint that `train.start_from` names. Raises InputError if this run cannot start from it."""
    source = _plan_weights(job).sources["checkpoint"]
    if job.train.lora:
        _check_adapter(job, source)
    return source


def write_start(job: Job) -> None:
    folder = job.root / START
    if job.train.lora is None:
        execute(_plan_weights(job), folder, choose_kernel(None))
        return
    source = check_start(job)
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    for path in source.folder.glob("adapter_*"):
        copy_synced(path, folder / path.name)
