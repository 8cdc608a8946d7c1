"""Plans a graft from its inputs' headers and a sample of their values. It finds mismatches, and writes nothing."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from functools import cached_property
from pathlib import Path
from typing import Any

from regraft.checkpoints.layouts.model_files import ADAPTER_CONFIG, CONFIG
from regraft.checkpoints.layouts.torchtitan_model import METAS_EMBEDDING, in_transformers_names
from regraft.checkpoints.weights.index import Weights
from regraft.checkpoints.weights.recipe import OutputTensor
from regraft.checkpoints.weights.tensors import Tensors
from regraft.core.errors import InputError
from regraft.core.formatting import few
from regraft.graft import lineage
from regraft.graft.ancestry import check_ancestry
from regraft.graft.blend import Blend
from regraft.graft.blend_checks import check_blend
from regraft.graft.chat import Chat, read_chat, side_files
from regraft.graft.config.agreement import Shapes, disagreements
from regraft.graft.descent import Streaming, checking_descent
from regraft.graft.export import exported
from regraft.graft.manifest import InputRecord, Kind, Report
from regraft.graft.matching import Matched, match
from regraft.graft.model_config import extra_layers, setting
from regraft.graft.names import is_computed_buffer, is_vocabulary
from regraft.graft.options import GraftOptions, checkpoint_roles, kind_of
from regraft.graft.precision import kept_in_fp32
from regraft.graft.recipes import Recipes, refusal
from regraft.graft.sources import ResidualSource, Source, open_tensors

_USUAL_SCALES = (0.25, 2.0)


@dataclass(frozen=True)
class Lineup:
    """A graft's input tensors, both as their files name them and as the graft does. Its undo record needs both."""

    weights: Weights = field(default_factory=lambda: Weights({}, {}, ""))  # The checkpoint's weights, as stored.
    # The residuals' inputs and a blend's base, as stored, by role.
    opened: dict[str, Tensors] = field(default_factory=dict)
    target: Tensors = field(default_factory=dict)
    operands: dict[str, Tensors] = field(default_factory=dict)
    is_adapter: bool = False


@dataclass(frozen=True)
class Plan:
    """Everything that is needed to write one graft, residual, export or checkpoint. Making a plan writes nothing."""

    kind: Kind
    sources: dict[str, Source]
    inputs: dict[str, InputRecord]  # The inputs' fingerprints, taken before anything was read.
    options: GraftOptions
    tensors: Sequence[OutputTensor]
    side_files: dict[str, bytes]
    report: Report
    lineup: Lineup = field(default_factory=Lineup)
    # Further files to copy, which may be too large to hold in memory.
    copied: dict[str, Path] = field(default_factory=dict)
    streaming: Streaming | None = None

    @cached_property
    def size(self) -> int:
        beside = [*map(len, self.side_files.values()), *(path.stat().st_size for path in self.copied.values())]
        return sum(tensor.size for tensor in self.tensors) + sum(beside)


def plan_graft(
    checkpoint: Source,
    residual_source: ResidualSource,
    options: GraftOptions,
    *,
    averaged_with: Sequence[Source] = (),
    read_once: bool = True,
) -> Plan:
    """Plans the graft of `checkpoint`, averaged with any others. Raises InputError if the inputs do not fit together.

    The output has the tensor names, the config and the vocabulary of `checkpoint`.
    """
    checkpoints = dict(zip(checkpoint_roles(1 + len(averaged_with)), (checkpoint, *averaged_with), strict=True))
    sources = checkpoints | residual_source.by_role()
    inputs = {role: source.record() for role, source in sources.items()}
    report = Report()
    if not (residual_source.residual or residual_source.instruct):
        weights, tensors, files = exported(checkpoint, residual_source, options, report)
        return Plan("export", sources, inputs, options, tensors, files, report, Lineup(weights, {}, weights.tensors))
    weights = _weights_of(checkpoint, residual_source, read_once)
    target, is_lora = trained_tensors(checkpoint, weights, residual_source.base), is_adapter(checkpoint, weights)
    report.read_from = f"the base model, with the LoRA adapter in {weights.read_from}" if is_lora else weights.read_from
    roles = [*residual_source.roles, *options.plus_by_role]
    if residual_source.residual and options.needs_base_values:
        roles.append("base")
    blended = {role: open_tensors(sources[role], role) for role in roles}
    opened = dict(blended)
    if residual_source.residual and options.takes_instruct_values:
        opened["instruct"] = open_tensors(sources["instruct"], "instruct")
    for role, source in list(checkpoints.items())[1:]:
        opened[role] = trained_tensors(source, _weights_of(source, residual_source, read_once), residual_source.base)
    chat = read_chat(checkpoint, residual_source, report)
    matched = match(target, chat.config, opened, {role: sources[role].model_config() for role in opened})
    report.tied = matched.tied

    stored = {role: sources[role].json(lineage.BASE_SAMPLE) for role in roles if kind_of(role) == "residual"}
    models = [matched.target, *(matched.operands[role] for role in opened if role == "instruct")]
    fp32_names = kept_in_fp32(models, chat.config) | set(stored.get("residual", {}).get("instruct_fp32", ()))
    rows = setting(residual_source.base.model_config(), "vocab_size") if residual_source.base else None
    base_rows = {role: stored[role].get("rows") or rows for role in stored}
    blend, layers = Blend(options, matched.operands, base_rows), extra_layers(chat.config, chat.instruct_config)
    recipes = Recipes(matched, options, blend, chat.tokenizer, fp32_names, base_rows.get("residual"), report)
    check_blend(recipes, sources, layers)
    tensors = recipes.build(layers, without_towers=chat.leaves_towers_out)
    if recipes.problems:
        raise refusal(checkpoint.location, recipes.problems)

    check_ancestry(sources, matched, opened, stored, options, report)
    _report_drift(matched, chat, options, report)
    _report_odd_scales(options, report)
    _report_idle_rules(options, [*matched.target, *report.from_instruct, *report.dropped], report)
    grown_to = _check_vocabulary(checkpoint, tensors, matched.target, chat)
    lineup = Lineup(weights, blended, matched.target, matched.operands, is_lora)
    shapes = {tensor.name: tensor.shape for tensor in tensors}
    files = side_files(chat, options, shapes, grown_to, report)
    _check_nothing_is_random(checkpoint, json.loads(files[CONFIG]), shapes, chat, options, report)
    streaming = checking_descent(sources, matched, opened, options, report)
    return Plan("graft", sources, inputs, options, tensors, files, report, lineup, streaming=streaming)


def _weights_of(checkpoint: Source, residual_source: ResidualSource, read_once: bool) -> Weights:
    """Returns a checkpoint's weights, with torchtitan's tensor names changed to transformers'.

    torchtitan uses the names of Meta's original Llama code. They are left as they are if the residual has those names
    too.
    """
    weights, others = checkpoint.weights(read_once=read_once), residual_source.by_role()
    if METAS_EMBEDDING not in weights.tensors or METAS_EMBEDDING in others[residual_source.roles[0]].weights().tensors:
        return weights
    configs = (source.model_config() for source in (residual_source.base, checkpoint, *others.values()) if source)
    return in_transformers_names(weights, next(filter(None, configs), {}), checkpoint.location)


def is_adapter(checkpoint: Source, weights: Weights) -> bool:
    """True if the checkpoint holds only a LoRA adapter, and not a whole model."""
    return weights.read_from.startswith("adapter_") and (checkpoint.folder / ADAPTER_CONFIG).is_file()


def trained_tensors(checkpoint: Source, weights: Weights, base: Source | None) -> Tensors:
    """Returns the trained model's tensors. For an adapter, those are the base's with the adapter applied."""
    if is_adapter(checkpoint, weights):
        from regraft.graft.lora import adapted_base

        return adapted_base(checkpoint, base)
    return open_tensors(checkpoint, "checkpoint", weights)


def _check_nothing_is_random(
    checkpoint: Source, config: dict[str, Any], shapes: Shapes, chat: Chat, options: GraftOptions, report: Report
) -> None:
    """Refuses a graft that lacks parameters which its config describes. transformers would fill them at random.

    Importing transformers takes seconds, so it is asked only if the graft is not built like the instruct model.
    """
    lacks_tensors = not all(map(is_computed_buffer, report.dropped))
    if not (lacks_tensors or chat.unexpected_differences or any(disagreements(config, shapes))):
        return
    from regraft.graft.conversion import unfilled_parameters

    if not (unfilled := unfilled_parameters(config, shapes)):
        return
    problem = f"its {CONFIG} describes {few(unfilled)}, which the graft lacks and transformers would fill at random."
    if not options.allow_partial:
        raise InputError(
            f"{checkpoint.location}: {problem} If training left out a whole part, such as a vision tower, graft with "
            f"--base and --instruct, which supplies it. Otherwise put the trained model's own {CONFIG} there."
        )
    report.partial = True
    report.warnings.append(f"the graft is partial: {problem}")


def _report_odd_scales(options: GraftOptions, report: Report) -> None:
    """Adds a warning to `report` for each of the graft's scales that is so far from 1 that it may be a typo.

    A small scale in a rule gives no warning, because rules often turn the residual down for some tensors.
    """
    least, most = _USUAL_SCALES
    odd = [rule.scale for rule in options.rules if rule.scale is not None and abs(rule.scale) > most]
    odd += [further.scale for further in options.plus if abs(further.scale) > most]
    for scale in odd if least <= options.scale <= most else [options.scale, *odd]:
        report.warnings.append(f"a scale of {scale:g} is far from 1, which adds the whole residual. Is it a typo?")
    if not 0 < options.domain_scale <= most:
        report.warnings.append(
            f"a domain scale of {options.domain_scale:g} is far from 1, which keeps all of the training. Is it a typo?"
        )


def _report_drift(matched: Matched, chat: Chat, options: GraftOptions, report: Report) -> None:
    """Warns in `report` if training moved the embedding's or the head's rows for the chat template's tokens.

    The base model never trained those rows, so movement there is noise, which can keep a reply from ending.
    """
    if not {"base", "instruct"} <= matched.operands.keys() or options.special_token_rows == "instruct":
        return
    for name in filter(is_vocabulary, [*report.grafted, *report.partly_grafted]):
        trio = [matched.target[name], *(matched.operands[role].get(name) for role in ("base", "instruct"))]
        tensors = [tensor for tensor in trio if tensor and len(tensor.shape) == 2]
        if len(tensors) < 3:
            continue
        drifted = [
            f"{chat.tokenizer.special_tokens.get(row, row)} by {drift:.0%}"
            for row in sorted({*chat.stop_ids, *chat.tokenizer.template_ids})
            if 0 <= row < min(tensor.shape[0] for tensor in tensors) and (drift := lineage.row_drift(row, *tensors))
        ]
        if drifted:
            report.warnings.append(
                f"{name}: the rows of chat tokens drifted in training: {few(drifted)} of their size. If replies "
                "do not stop, use --special-token-rows instruct (graft.special_token_rows in a config)."
            )


def _report_idle_rules(options: GraftOptions, names: list[str], report: Report) -> None:
    """Warns in `report` of each graft rule whose glob matches no tensor's name."""
    for rule in options.rules:
        if not any(fnmatchcase(name, rule.match) for name in names):
            report.warnings.append(f"the rule {rule.match!r} fits no tensor. A glob must cover the whole name.")


def _check_vocabulary(checkpoint: Source, tensors: Sequence[OutputTensor], target: Tensors, chat: Chat) -> int | None:
    """Returns the `vocab_size` to write into the graft's config if it differs from the checkpoint's, and else None.

    Raises InputError if the graft's embedding and head would differ in size, or would have no row for a stop token.
    """
    size = setting(chat.config, "vocab_size")
    rows = {
        tensor.name: tensor.shape[0]
        for tensor in tensors
        if tensor.name in target and is_vocabulary(tensor.name) and len(tensor.shape) == 2
    }
    if size in (target[name].shape[0] for name in rows):
        rows = {name: count for name, count in rows.items() if target[name].shape[0] == size}
    if not rows:
        return None
    count = max(rows.values())
    if min(rows.values()) < count and any(rows[name] != target[name].shape[0] for name in rows):
        raise InputError(
            f"{checkpoint.location}: the vocabulary must grow to {count} rows, and the residual has them only for "
            f"some of {few(rows)}. Graft with --base and --instruct instead."
        )
    if beyond := [str(number) for number in chat.stop_ids if number >= count]:
        raise InputError(
            f"{checkpoint.location}: the instruct model ends a reply with token {few(beyond)}, but the graft would "
            f"have only {count} rows. Graft with --base and --instruct, which supplies the missing rows."
        )
    # The config may be another input's, whose vocabulary is not the checkpoint's.
    return count if count != size and len(set(rows.values())) == 1 and isinstance(size, int) else None
