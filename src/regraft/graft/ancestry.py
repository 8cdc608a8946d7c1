"""Checks that a graft's checkpoint and residual come from the same base model, by comparing samples of their values."""

from collections.abc import Mapping, Sequence
from operator import add
from typing import Any

from regraft.checkpoints.weights.tensors import Tensor, Tensors
from regraft.core.errors import InputError
from regraft.graft import lineage
from regraft.graft.manifest import Report
from regraft.graft.matching import Matched
from regraft.graft.options import GraftOptions, kind_of
from regraft.graft.sources import Source
from regraft.graft.vocabulary import Tokenizer

TO_GRAFT_ANYWAY = "To graft all the same, pass --allow-unrelated (graft.allow_unrelated in a config)."
_MOST_OF_THE_RESIDUAL = 1.25


def check_ancestry(
    sources: Mapping[str, Source],
    matched: Matched,
    opened: Mapping[str, Tensors],
    stored: Mapping[str, Mapping[str, Any]],
    options: GraftOptions,
    report: Report,
) -> None:
    """Raises InputError if sampled values show that a graft's inputs do not come from the same base model.

    It also raises if the residual would be added twice, or if the base and the instruct model are swapped. A problem
    that is not certain becomes a warning in `report`. `stored` has, for the role of each stored residual, the sample of
    its base model's values that the residual keeps.
    """

    def probes(ours: Tensors, role: str, among: Sequence[str] = report.grafted) -> list[lineage.Probe]:
        # The sample is looked up by tensor, because matching may have changed the names.
        sample = stored.get(role, {}).get("values", {})
        base_values = {opened[role][name]: numbers for name, numbers in sample.items() if name in opened[role]}
        return _probes({name: ours[name] for name in among}, matched.operands, role, base_values)

    def note(problem: str | None, *, is_certain: bool = True) -> None:
        if problem and is_certain and not options.allow_unrelated:
            raise InputError(f"{problem} {TO_GRAFT_ANYWAY}")
        if problem and problem not in report.warnings:
            report.doubtful_lineage = True
            report.warnings.append(problem)

    main = "residual" if "residual" in sources else "instruct"
    origin, swapped = sources["residual" if main == "residual" else "base"].location, why_swapped(sources)
    for role in (role for role in sources if kind_of(role) == "checkpoint"):
        ours, name = matched.operands.get(role, matched.target), sources[role].location
        found = probes(ours, main, [grafted for grafted in report.grafted if grafted in ours])
        held = lineage.held_residual(found)
        if mismatch := lineage.mismatch(found, name, origin, stored=main == "residual"):
            note(mismatch)
        elif swapped:
            # Some base models have a chat template, and a folder of bare weights has none whichever model it holds.
            is_certain = held is not None or Tokenizer(sources["instruct"].folder).has_vocabulary
            note(f"{swapped} Exchange --base and --instruct (model.base and model.instruct).", is_certain=is_certain)
        elif held and _is_too_much(options.scale, options.domain_scale * held.share):
            note(
                f"{name} already holds {held.share:.0%} of the residual, so the graft would count it twice. If it was "
                "trained from the instruct model or from a graft, it needs no graft: use it as it is, or with "
                "--scale 0. Otherwise the base and the instruct model are swapped: exchange them.",
                is_certain=held.is_certain,
            )
        elif main == "residual" or not sources["base"].folder.samefile(sources["instruct"].folder):
            note(lineage.doubt(found, origin), is_certain=False)
    for role, plus in options.plus_by_role.items():
        needed = [matched.operands[needed_role] for needed_role in (role, "base") if needed_role in matched.operands]
        names = lineage.probed_names(
            {name: matched.target[name] for name in report.grafted if all(name in tensors for tensors in needed)}
        )
        further = probes(matched.target, role, names)
        note(lineage.further_mismatch(further, plus.location, stored=plus.kind == "residual"))
        held = lineage.held_residual([_probe_further(matched, role, main, name) for name in names])
        if held and _is_too_much(options.scale, plus.scale * held.share):
            note(
                f"{plus.location} descends from the instruct model: it holds {held.share:.0%} of the instruction "
                "residual, which then counts twice. To add only what it learned since, extract that with "
                "`regraft extract --base INSTRUCT --instruct MODEL`, and give it as --plus-residual.",
                is_certain=held.is_certain,
            )


def _is_too_much(scale: float, held: float) -> bool:
    """True if adding the residual at `scale` to a model that already holds the share `held` of it gives well over 100%.

    Half a residual from each of two inputs, for example, is a sound blend.
    """
    return scale > 0 and held > 0 and scale + held > _MOST_OF_THE_RESIDUAL


def why_swapped(sources: Mapping[str, Source]) -> str | None:
    """Returns why the base and the instruct model seem to be swapped, or None.

    It goes by their chat templates. Their values cannot tell, because I − B and B − I are equally plausible residuals.
    """
    base, instruct = sources.get("base"), sources.get("instruct")
    if not (base and instruct) or Tokenizer(instruct.folder).template_text or not Tokenizer(base.folder).template_text:
        return None
    return (
        f"the base and the instruct model seem to be swapped: {base.location} has a chat template, "
        f"and {instruct.location} has none."
    )


def _probes(
    ours: Tensors, operands: Mapping[str, Tensors], role: str, base_values: Mapping[Tensor, list[float]]
) -> list[lineage.Probe]:
    """Returns values sampled at the same places in the checkpoint's matrices, the residual of `role` and the base."""
    theirs, base = operands[role], operands.get("base", {})
    if kind_of(role) != "residual":
        return [lineage.probe_pair(ours[name], base[name], theirs[name]) for name in lineage.probed_names(ours)]
    names = [name for name in ours if theirs[name] in base_values] or lineage.probed_names(ours)
    return [
        lineage.Probe(
            lineage.probe_values(ours[name]),
            lineage.probe_values(theirs[name]),
            lineage.probe_values(base[name]) if name in base else base_values.get(theirs[name]),
        )
        for name in names
    ]


def _probe_further(matched: Matched, role: str, main: str, name: str) -> lineage.Probe:
    """Samples one matrix of the base model plus the extra residual that has `role`, such as a `--plus-model`.

    The sum is returned in a checkpoint's place, so that `lineage.held_residual` can tell whether it already holds the
    instruction residual. If the base's weights were not opened, the checkpoint stands in for the base.
    """
    base = lineage.probe_values(matched.operands.get("base", matched.target)[name])
    further, residual = (_residual(matched.operands, input_role, name) for input_role in (role, main))
    return lineage.Probe(list(map(add, base, further)), residual, base)


def _residual(operands: Mapping[str, Tensors], role: str, name: str) -> Sequence[float]:
    if kind_of(role) == "residual":
        return lineage.probe_values(operands[role][name])
    return lineage.probe_pair(operands[role][name], operands["base"][name], operands[role][name]).residual
