"""Finds what each name on the command line stands for: a model as it is, a run's best, or a graft made in memory."""

import logging
import os
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

from regraft.checkpoints.layouts.discovery import find_checkpoints
from regraft.checkpoints.layouts.model_files import weight_files
from regraft.checkpoints.layouts.places import FILE_SUFFIX, checkpoint_of, graft_of, is_apart, trainers_folder
from regraft.core.errors import InputError, UsageError
from regraft.data.settings import PASSAGES
from regraft.flows.config import Layer, entered, load_merge_config
from regraft.graft.manifest import MANIFEST, read_manifest
from regraft.graft.options import MOST_BLENDED, GraftOptions
from regraft.graft.plan import Plan, plan_graft
from regraft.graft.settings import ModelSettings
from regraft.graft.sources import Source
from regraft.graft.undo.cleaned import locate_checkpoint
from regraft.graft.vocabulary import Tokenizer
from regraft.run.model import Model, TunedModel, scores_by_name
from regraft.run.ranking import NONE_IS_GOOD
from regraft.run.run_file import MERGE_FILE, RUN_FILE, was_trained_directly
from regraft.run.scores import BEST, has_users_best, why_none_is_best
from regraft.run.tuned import chosen_model, scan_models, with_weights

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Speaker:
    """A model to chat with, under the name that the chat shows."""

    name: str
    model: Source | Plan

    @property
    def parameters(self) -> int:
        if isinstance(self.model, Source):
            return self.model.parameter_count()
        return sum(tensor.size // tensor.dtype.size for tensor in self.model.tensors)

    @property
    def template_folder(self) -> Path | None:
        """The folder with the model's chat template, if it has one."""
        sources = [self.model] if isinstance(self.model, Source) else self.model.sources.values()
        return next((source.settings for source in sources if Tokenizer(source.settings).template_text), None)


def speakers_for(names: Sequence[str], flags: Layer, *, average: bool) -> list[Speaker]:
    """Returns a model to chat with for each name on the command line.

    If `flags` has graft settings, checkpoints are grafted in memory. A graft or an input model is used as it is.
    """
    if average:
        return [Speaker(f"the mean of {len(names)}", _plan(names, _root_around(names[0]), [flags]))]
    speakers = [_speaker(name, flags) for name in names]
    if flags and not any(isinstance(speaker.model, Plan) for speaker in speakers):
        raise UsageError(
            f"{names[0]}: is no checkpoint, so there is nothing to graft. "
            "Name a checkpoint, or drop the graft's flags, such as --base."
        )
    return speakers


def _speaker(name: str, flags: Layer) -> Speaker:
    folder = Path(Source.location_of(name))
    folder = entered(folder, []) if folder.is_absolute() and not weight_files(folder) else folder
    if folder.is_absolute() and ((models := scan_models(folder, None)) or _is_an_empty_run(folder)):
        return _blend_of_run(name, folder, models, flags) if flags else _best_of_run(name, folder, models)
    if not flags or (folder.is_absolute() and _is_graft(folder)) or _is_an_input(name, flags):
        return Speaker(name, locate_checkpoint(name))
    return Speaker(f"{name}, grafted", _plan([name], _root_around(name), [flags]))


def _is_an_empty_run(folder: Path) -> bool:
    return (is_apart(folder) or (folder / RUN_FILE).is_file()) and not weight_files(folder)


def _best_of_run(name: str, root: Path, models: Sequence[Model]) -> Speaker:
    if has_users_best(root):
        return Speaker(name, Source.locate(root / BEST))
    if (chosen := chosen_model(models)) is None:
        if cause := why_none_is_best(scores_by_name(models)):
            raise InputError(f"{root}: {NONE_IS_GOOD}. {cause}. Run `regraft tune`, or name one model's folder.")
        raise InputError(
            f"{root}: has no graft yet. Run `regraft merge` or `regraft tune`, or name one model's folder."
        )
    log.info("%s stands for %s", name, chosen.graft)
    return Speaker(name, Source.locate(chosen.graft))


def _blend_of_run(name: str, root: Path, models: Sequence[Model], flags: Layer) -> Speaker:
    """Returns a graft in memory of the checkpoints behind a run's best model."""
    return Speaker(f"{name}, grafted", _plan_again(root, models, chosen_model(models), flags))


def plan_behind(name: str, flags: Layer) -> Plan:
    """Plans the graft that a name stands for: a checkpoint's, a run's best model, or a graft that is on the disk."""
    folder = Path(Source.location_of(name))
    if not folder.is_absolute():
        return _plan([name], None, [flags])
    if _is_graft(folder := folder.resolve()):
        for root in folder.parents[:2]:
            models = scan_models(root, None) if _is_a_run(root) else []
            if model := next((model for model in models if model.graft.resolve() == folder), None):
                return _plan_again(root, models, model, flags)
        manifest = read_manifest(folder)
        inputs = {
            role: manifest.inputs[role].location for role in ModelSettings.model_fields if role in manifest.inputs
        }
        names = [checkpoint.location for checkpoint in manifest.checkpoints]
        plan = _plan(names, None, [{"model": inputs}, _settings_of(manifest.options), flags])
        if plan.inputs["checkpoint"].fingerprint != manifest.inputs["checkpoint"].fingerprint:
            raise InputError(f"{names[0]}: has changed since {name} was made from it. Name the checkpoint itself.")
        return plan
    root = folder if weight_files(folder) else entered(folder, [])
    if not (models := scan_models(root, None)):
        return _plan([name], _root_around(name), [flags])
    if has_users_best(root):
        return plan_behind(str(root / BEST), flags)
    if (chosen := chosen_model(models)) is None and (cause := why_none_is_best(scores_by_name(models))):
        raise InputError(f"{root}: {NONE_IS_GOOD}. {cause}. Run `regraft tune`, or name one model's folder.")
    return _plan_again(root, models, chosen, flags)


def run_with_passages(name: str) -> Path | None:
    """Returns the run that a name stands for, or whose model it is, if that run keeps passages of its documents."""
    if not os.path.exists(path := Path(name).expanduser().absolute()):
        return None
    named = entered(path, []) if path.is_dir() and not weight_files(path) else path
    # The deepest of a run's models is a GGUF file, such as ROOT/checkpoint-9/residued.export/Q8_0.gguf.
    for folder in (named, *path.resolve().parents[:3]):
        if folder.is_dir() and ((root := trainers_folder(folder)) / PASSAGES).is_file():
            return root
    return None


def _is_a_run(folder: Path) -> bool:
    return is_apart(folder) or any((folder / name).is_file() for name in (RUN_FILE, MERGE_FILE))


def _plan_again(root: Path, models: Sequence[Model], model: Model | None, flags: Layer) -> Plan:
    """Plans one of a run's models from its checkpoints, or with no `model` the graft of the newest checkpoint.

    It has that model's settings, unless the command's flags give others.
    """
    readable = [checkpoint.name for checkpoint in with_weights(models)]
    names = list(model.sources) if isinstance(model, TunedModel) else [model.name] if model else readable[:1]
    if not names:
        raise InputError(f"{root}: has no checkpoint whose weights can be read. `regraft status` says why.")
    made = _settings_of(model.manifest.options) if model and model.manifest else {}
    return _plan([str(checkpoint_of(graft_of(root, checkpoint))) for checkpoint in names], root, [made, flags])


def _settings_of(options: GraftOptions) -> Layer:
    """Returns the config's `graft` section that gives these options, with the scale that any search has found."""
    settings = {name: value for name, value in asdict(options).items() if name != "search"}
    return {"graft": settings | {"plus": [{plus.kind: plus.location, "scale": plus.scale} for plus in options.plus]}}


def _plan(names: Sequence[str], root: Path | None, layers: list[Layer]) -> Plan:
    """Plans a graft of these checkpoints. What the layers leave out comes from the settings that `root` remembers."""
    config = load_merge_config(root, layers)
    if config.graft.scale == "auto":
        raise UsageError("no scale is searched for here. Give a number, such as --scale 0.9, or run `regraft tune`.")
    if len(names) > MOST_BLENDED:
        raise UsageError(f"{len(names)} checkpoints are more than the limit of {MOST_BLENDED} that can be averaged")
    inputs = config.model.locate(config.graft, may_be_direct=root is not None and was_trained_directly(root))
    options = config.graft.options()
    apart = root if root and is_apart(root) else None
    grafts = [apart / Path(name).name.removesuffix(FILE_SUFFIX) if apart else None for name in names]
    first, *others = (locate_checkpoint(name, inputs, graft) for name, graft in zip(names, grafts, strict=True))
    plan = plan_graft(first, inputs, options, averaged_with=others, read_once=False)
    scales = f"domain scale {options.domain_scale:g} and scale {options.scale:g}"
    log.info("grafting %s in memory, at %s", " and ".join(source.location for source in (first, *others)), scales)
    for warning in plan.report.warnings:
        log.warning("%s", warning)
    return plan


def _root_around(name: str) -> Path | None:
    folder = Path(Source.location_of(name))
    is_in_a_run = folder.is_absolute() and any(
        checkpoint.path == folder for checkpoint in find_checkpoints(folder.parent)
    )
    return folder.parent if is_in_a_run else None


def _is_graft(folder: Path) -> bool:
    return (folder / MANIFEST).is_file() and read_manifest(folder).kind == "graft"


def _is_an_input(name: str, flags: Layer) -> bool:
    return Source.location_of(name) in map(Source.location_of, flags.get("model", {}).values())
