"""Plans a graft from headers and a small sample of values. Every mismatch is found here, and nothing is written."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from functools import cached_property
from pathlib import Path
from typing import Any

from regraft.errors import InputError
from regraft.formatting import few
from regraft.graft import lineage
from regraft.graft.chat import Chat, read_chat, side_files
from regraft.graft.export import exported
from regraft.graft.manifest import InputRecord, Kind, Report
from regraft.graft.matching import Matched, match
from regraft.graft.model_config import extra_layers, setting
from regraft.graft.names import is_vocabulary
from regraft.graft.options import GraftOptions
from regraft.graft.precision import kept_in_fp32
from regraft.graft.recipes import Recipes, refusal
from regraft.graft.sources import ResidualSource, Source, open_tensors
from regraft.graft.vocabulary import Tokenizer
from regraft.layouts.model_files import ADAPTER_CONFIG
from regraft.weights.index import Weights
from regraft.weights.recipe import OutputTensor
from regraft.weights.tensors import Tensor, Tensors

_USUAL_SCALES = (0.25, 2.0)


@dataclass(frozen=True)
class Lineup:
    """The inputs' tensors as they are stored, and under the output's names. The undo record joins the two."""

    weights: Weights = field(default_factory=lambda: Weights({}, {}, ""))  # The checkpoint's.
    opened: dict[str, Tensors] = field(default_factory=dict)  # The operands', by role.
    target: Tensors = field(default_factory=dict)
    operands: dict[str, Tensors] = field(default_factory=dict)
    is_adapter: bool = False


@dataclass(frozen=True)
class Plan:
    kind: Kind
    sources: dict[str, Source]
    inputs: dict[str, InputRecord]  # As they were before anything was read.
    options: GraftOptions
    tensors: Sequence[OutputTensor]
    side_files: dict[str, bytes]
    report: Report
    lineup: Lineup = field(default_factory=Lineup)
    copied: dict[str, Path] = field(default_factory=dict)  # Further files, which may be too large to hold.

    @cached_property
    def size(self) -> int:
        beside = [*map(len, self.side_files.values()), *(path.stat().st_size for path in self.copied.values())]
        return sum(tensor.size for tensor in self.tensors) + sum(beside)


def plan_graft(
    checkpoint: Source, residual_source: ResidualSource, options: GraftOptions, *, read_once: bool = True
) -> Plan:
    sources = {"checkpoint": checkpoint, **residual_source.by_role()}
    inputs = {role: source.record() for role, source in sources.items()}
    report = Report()
    if not (residual_source.residual or residual_source.instruct):
        weights, tensors, files = exported(checkpoint, residual_source, options, report)
        return Plan("export", sources, inputs, options, tensors, files, report, Lineup(weights, {}, weights.tensors))
    weights = checkpoint.weights(read_once=read_once)
    is_adapter = weights.read_from.startswith("adapter_") and (checkpoint.folder / ADAPTER_CONFIG).is_file()
    if is_adapter:
        from regraft.graft.lora import adapted_base

        target = adapted_base(checkpoint, residual_source.base)
        report.read_from = f"the base model, with the LoRA adapter in {weights.read_from}"
    else:
        target, report.read_from = open_tensors(checkpoint, "checkpoint", weights), weights.read_from
    roles = list(residual_source.roles)
    if residual_source.residual and options.takes_instruct_values:
        roles.append("instruct")
    opened = {role: open_tensors(sources[role], role) for role in roles}
    chat = read_chat(checkpoint, residual_source, report)
    matched = match(target, chat.config, opened, {role: sources[role].model_config() for role in roles})
    report.tied = matched.tied

    stored = residual_source.residual.json(lineage.BASE_SAMPLE) if residual_source.residual else {}
    models = [matched.target, *(matched.operands[role] for role in roles if role == "instruct")]
    fp32_names = kept_in_fp32(models, chat.config) | set(stored.get("instruct_fp32", ()))
    base_rows = stored.get("rows") or (
        setting(residual_source.base.model_config(), "vocab_size") if residual_source.base else None
    )
    recipes = Recipes(matched, options, chat.tokenizer, fp32_names, base_rows, report)
    tensors = recipes.build(extra_layers(chat.config, chat.instruct_config))
    if recipes.problems:
        raise refusal(checkpoint.location, recipes.problems)

    _check_lineage(sources, _probes(matched, report, opened.get("residual", {}), stored), options, report)
    _report_drift(matched, chat, options, report)
    _report_odd_scales(options, report)
    _report_idle_rules(options, [*matched.target, *report.from_instruct, *report.dropped], report)
    grown_to = _check_vocabulary(checkpoint, tensors, matched.target, chat)
    lineup = Lineup(
        weights, {role: opened[role] for role in residual_source.roles}, matched.target, matched.operands, is_adapter
    )
    return Plan("graft", sources, inputs, options, tensors, side_files(chat, options, grown_to, report), report, lineup)


def _probes(matched: Matched, report: Report, as_opened: Tensors, stored: dict[str, Any]) -> list[lineage.Probe]:
    grafted = {name: matched.target[name] for name in report.grafted}
    if "residual" not in matched.operands:
        base, instruct = matched.operands["base"], matched.operands["instruct"]
        return [lineage.probe_pair(grafted[name], base[name], instruct[name]) for name in lineage.probed_names(grafted)]
    residual = matched.operands["residual"]
    # By tensor, since matching may have changed the names.
    base_values: dict[Tensor, list[float]] = {
        as_opened[name]: numbers for name, numbers in stored.get("values", {}).items() if name in as_opened
    }
    names = [name for name in grafted if residual[name] in base_values] or lineage.probed_names(grafted)
    return [
        lineage.Probe(
            lineage.probe_values(grafted[name]), lineage.probe_values(residual[name]), base_values.get(residual[name])
        )
        for name in names
    ]


def _check_lineage(
    sources: dict[str, Source], probes: list[lineage.Probe], options: GraftOptions, report: Report
) -> None:
    checkpoint, origin = sources["checkpoint"].location, (sources.get("residual") or sources["base"]).location
    mismatch = lineage.mismatch(probes, checkpoint, origin, stored="residual" in sources)
    if mismatch and not options.allow_unrelated:
        raise InputError(f"{mismatch} To graft all the same, pass --allow-unrelated.")
    if doubt := mismatch or why_swapped(sources) or lineage.doubt(probes, checkpoint):
        report.doubtful_lineage = True
        report.warnings.append(doubt)


def why_swapped(sources: dict[str, Source]) -> str | None:
    """Values cannot tell: I − B and B − I are equally plausible residuals."""
    base, instruct = sources.get("base"), sources.get("instruct")
    if not (base and instruct) or Tokenizer(instruct.folder).template_text or not Tokenizer(base.folder).template_text:
        return None
    return (
        f"the base and the instruct model seem to be swapped: {base.location} has a chat template, "
        f"and {instruct.location} has none."
    )


def _report_odd_scales(options: GraftOptions, report: Report) -> None:
    """A rule may well turn the residual down for a few tensors."""
    least, most = _USUAL_SCALES
    odd = [rule.scale for rule in options.rules if rule.scale is not None and abs(rule.scale) > most]
    for scale in odd if least <= options.scale <= most else [options.scale, *odd]:
        report.warnings.append(f"a scale of {scale:g} is far from 1, which adds the whole residual. Is it a typo?")


def _report_drift(matched: Matched, chat: Chat, options: GraftOptions, report: Report) -> None:
    """The base never trained its chat tokens' rows, so movement there is noise that can keep a reply from ending."""
    if "base" not in matched.operands or options.special_token_rows == "instruct":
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
    for rule in options.rules:
        if not any(fnmatchcase(name, rule.match) for name in names):
            report.warnings.append(f"the rule {rule.match!r} fits no tensor. A glob must cover the whole name.")


def _check_vocabulary(checkpoint: Source, tensors: Sequence[OutputTensor], target: Tensors, chat: Chat) -> int | None:
    """The vocabulary's new size, if it grows. Refuses an output that could not load, or could not end a reply."""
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
