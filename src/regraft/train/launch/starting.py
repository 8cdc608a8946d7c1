"""Writes the weights of `train.start_from`, from whatever layout, as a folder that the trainer can load."""

from pathlib import Path

from regraft.checkpoints.layouts.discovery import find_checkpoints
from regraft.checkpoints.layouts.model_files import CONFIG
from regraft.checkpoints.weights.compute import choose_kernel
from regraft.checkpoints.weights.recipe import verbatim
from regraft.core.errors import InputError
from regraft.core.formatting import few
from regraft.core.storage import require_folder
from regraft.graft.execute import execute
from regraft.graft.manifest import Report
from regraft.graft.matching import match
from regraft.graft.names import is_computed_buffer
from regraft.graft.options import GraftOptions
from regraft.graft.plan import Plan
from regraft.graft.sources import Source, open_tensors
from regraft.graft.undo.cleaned import locate_checkpoint
from regraft.run.claim import SET_ASIDE
from regraft.run.scan import scan
from regraft.run.tuned import with_weights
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


def plan_start_weights(job: Job) -> Plan:
    """Plans copying the weights that `train.start_from` names into a folder that the trainer can load.

    Raises InputError unless their tensors have the base model's names and shapes.
    """
    source, base = locate_start(job), Source.locate(job.base)
    weights, config = source.weights(), base.model_config()
    matched = match(
        open_tensors(source, "checkpoint", weights), config, {"base": open_tensors(base, "base")}, {"base": config}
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


def write_start_weights(job: Job) -> None:
    execute(plan_start_weights(job), job.root / START, choose_kernel(None))
