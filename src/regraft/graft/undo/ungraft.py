"""`regraft ungraft`: rebuilds the weights of a checkpoint that clean-up has deleted, and writes them to a folder."""

import logging
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path

from regraft.checkpoints.layouts.model_files import SETTINGS_FILES
from regraft.checkpoints.layouts.places import checkpoint_of, is_apart
from regraft.checkpoints.layouts.registry import fingerprint
from regraft.checkpoints.weights.blocks import Progress
from regraft.checkpoints.weights.compute import choose_kernel
from regraft.checkpoints.weights.index import open_weights
from regraft.checkpoints.weights.recipe import Formula, OutputTensor, Span, blended, verbatim
from regraft.core.errors import InputError, UsageError
from regraft.core.formatting import few
from regraft.core.storage import require_folder
from regraft.graft.blend import Blend, as_change, undone
from regraft.graft.execute import execute
from regraft.graft.manifest import MANIFEST, Manifest, Report, read_manifest
from regraft.graft.matching import match
from regraft.graft.options import GraftOptions, flag_of, kind_of
from regraft.graft.plan import Plan
from regraft.graft.sources import ResidualSource, Source, open_tensors
from regraft.graft.undo.cleaned import Cleaned, find_cleaned, graft_in, is_intact, no_record
from regraft.graft.undo.record import RECORD, graft_hash, records_of
from regraft.graft.verify import verify_unedited

log = logging.getLogger(__name__)


def ungraft(
    folder: Path, out: Path, given: dict[str, str], record: Path | None, approximate: bool, progress: Progress | None
) -> Manifest:
    """Rebuilds the weights of a checkpoint that clean-up has deleted, and writes them to `out`.

    `folder` is the checkpoint's folder or its graft's. `given` has, by role, the residual or the models to read in
    place of those that the graft was made from.
    """
    # The checkpoint was a single file, so its graft is in a folder named after it.
    if not folder.is_dir() and graft_in(folder).parent.is_dir():
        folder = graft_in(folder).parent
    require_folder(folder)
    is_graft = (folder / MANIFEST).is_file() and not graft_in(folder).is_dir() and not records_of(graft_in(folder))
    graft = folder.resolve() if is_graft else graft_in(folder.absolute())
    if approximate:
        plan = _plan_approximation(graft, given)
    else:
        cleaned = _cleaned(graft, record)
        _refuse_other_roles(graft, given, cleaned.undo.inputs, is_blend=cleaned.undo.blend)
        plan = plan_ungraft(replace(cleaned, given=given, only_given=True))
    for part in (graft, plan.sources["checkpoint"].folder):
        if out.resolve().is_relative_to(part.resolve()) or part.resolve().is_relative_to(out.resolve()):
            raise UsageError(f"{out}: overlaps {part}, which the weights are rebuilt from. Choose another --out.")
    return execute(plan, out, choose_kernel(None), progress)


def plan_ungraft(cleaned: Cleaned) -> Plan:
    """Plans writing a cleaned-up checkpoint's weights and small files from its undo record."""
    weights, record = cleaned.weights(), cleaned.undo
    tensors = [] if cleaned.is_kept_whole else [verbatim(name, tensor) for name, tensor in weights.tensors.items()]
    report = Report(read_from=f"the undo record of {record.read_from}")
    if record.rounded:
        report.warnings.append(
            "the checkpoint's fp32 weights come back rounded to bf16, as `retention.undo: rounded` kept them."
        )
    inputs, copied = {"checkpoint": cleaned.record()}, {name: cleaned.folder / name for name in record.kept}
    return Plan("checkpoint", {"checkpoint": cleaned}, inputs, GraftOptions(), tensors, {}, report, copied=copied)


def _refuse_other_roles(graft: Path, given: Collection[str], roles: Collection[str], *, is_blend: bool) -> None:
    """Raises UsageError if the user named an input that the graft did not have.

    In a plain graft, but not in a blend, a pair of models and their residual can stand in for each other.
    """
    if others := [role for role in given if role not in roles and (is_blend or role.startswith("plus-"))]:
        flags = " ".join(flag_of(role) for role in roles if kind_of(role) != "checkpoint")
        raise UsageError(f"{graft}: has no input for this {flag_of(others[0])}. Its inputs are, in order: {flags}.")


def _cleaned(graft: Path, record: Path | None) -> Cleaned:
    checkpoint = checkpoint_of(graft)
    if record and not (record / RECORD).is_file():
        raise InputError(f"{record}: has no {RECORD}, so it is not an undo record. Name the record's folder.")
    if cleaned := find_cleaned(str(checkpoint), graft, record):
        if record and (graft / MANIFEST).is_file() and cleaned.undo.graft != graft_hash(read_manifest(graft)):
            raise InputError(f"{record}: is the record of another graft than {graft}. Name that graft, or its record.")
        if not record and is_intact(checkpoint, graft) and fingerprint(checkpoint) != cleaned.undo.checkpoint:
            log.warning(
                "%s has been saved again since it was cleaned up. ungraft writes the older weights to --out, and "
                "leaves the new save as it is",
                checkpoint,
            )
        return cleaned
    manifest = read_manifest(graft) if (graft / MANIFEST).is_file() else None
    if (graft == graft_in(checkpoint) or is_apart(graft.parent)) and is_intact(checkpoint, graft):
        raise InputError(f"{checkpoint}: is not cleaned up, so there is nothing to undo. Use its own weights.")
    if manifest is None or manifest.kind not in ("graft", "export"):
        raise InputError(
            f"{graft}: is not a graft that regraft made. Name a checkpoint that was cleaned up, or its graft."
        )
    raise no_record(checkpoint if graft == graft_in(checkpoint) else graft)


def _plan_approximation(graft: Path, given: dict[str, str]) -> Plan:
    """Plans an approximation of a checkpoint's weights without an undo record: its graft minus the scaled residual.

    The graft's rounding is not corrected, and no hash shows that the residual is the right one.
    """
    manifest = verify_unedited(graft)
    options, was = manifest.options, manifest.report
    _refuse_other_roles(graft, given, manifest.inputs, is_blend=options.is_blend)
    if not options.domain_scale:
        raise InputError(
            f"{graft}: was made with a domain scale of 0, so it holds nothing of the training. "
            "Rebuild the weights from the undo record, without --approximate."
        )
    stored = {role: record.pinned for role, record in manifest.inputs.items()}
    is_pair = "residual" not in given and {"base", "instruct"} <= given.keys() and not options.is_blend
    names = given if is_pair else stored | given
    residual_source = ResidualSource.named(names, replace(options, rules=(), special_token_rows="graft"))
    main, sources = residual_source.roles, residual_source.by_role()
    roles = dict.fromkeys([*main, *options.plus_by_role, *(["base"] if options.needs_base_values else [])])
    source, opened = Source(str(graft), graft), {role: open_tensors(sources[role], role) for role in roles}
    ours = open_weights(graft).tensors
    matched = match(ours, source.model_config(), opened, {role: sources[role].model_config() for role in roles})
    blend, grafted = Blend(options, matched.operands, {}), {*was.grafted}
    changed, tensors = {*grafted, *was.partly_grafted, *was.from_instruct}, []
    for name, tensor in matched.target.items():
        theirs = {role: matched.operands[role][name] for role in roles if name in matched.operands[role]}
        residual = [theirs[role] for role in main] if theirs.keys() >= {*main} else []
        is_misshapen = name in changed and any(operand.shape[1:] != tensor.shape[1:] for operand in theirs.values())
        if is_misshapen or (name in grafted and not residual):
            raise InputError(
                f"{few(names[role] for role in roles)}: lacks the graft's {name}, or has it in another shape. "
                "Name the inputs that the graft was made from."
            )
        if name not in changed or not tensor.dtype.floating:
            tensors.append(verbatim(name, tensor))
            continue
        rule, common = options.rule_for(name), min(operand.count for operand in (tensor, *residual))
        scale = options.scale if rule is None else 1.0 if rule.keep == "instruct" else rule.scale or 0.0
        if options.is_blend and not (rule and rule.keep):
            made = blend.grafted(name, 0, common, tensor, residual, scale)
            spans = [blended(span.start, span.stop, tensor, undone(span, tensor)) for span in made]
        else:
            spans = [blended(0, common, tensor, [as_change(-scale, residual)] if residual else [])]
        rest = Span(common, tensor.count, Formula.COPY, (tensor,))
        tensors.append(OutputTensor(name, tensor.dtype, tensor.shape, (*spans, rest)))
    report = Report(read_from="the graft, with the residual taken off")
    report.warnings.append("these weights are approximate, and the config and the tokenizer are the graft's.")
    if len(manifest.checkpoints) > 1:
        report.warnings.append(f"these weights are the mean of {len(manifest.checkpoints)} checkpoints.")
    if was.from_instruct:
        report.warnings.append(f"the graft holds nothing of what {few(was.from_instruct)} learned in training.")
    for role in roles:
        if role not in manifest.inputs or sources[role].record().fingerprint != manifest.inputs[role].fingerprint:
            report.warnings.append(f"nothing shows that {sources[role].location} is the graft's own {role}.")
    kept = [name for name in manifest.files if name in SETTINGS_FILES or name.endswith((".py", ".jinja"))]
    inputs, copied = {"checkpoint": source.record()}, {name: graft / name for name in kept}
    return Plan("checkpoint", {"checkpoint": source}, inputs, GraftOptions(), tensors, {}, report, copied=copied)
