"""Holds each input of a graft against the base, by the samples of `lineage`."""

from collections.abc import Mapping, Sequence
from typing import Any

from regraft.errors import InputError
from regraft.graft import lineage
from regraft.graft.manifest import Report
from regraft.graft.matching import Matched
from regraft.graft.options import GraftOptions, kind_of
from regraft.graft.sources import Source
from regraft.graft.vocabulary import Tokenizer
from regraft.weights.tensors import Tensor, Tensors


def check_ancestry(
    sources: Mapping[str, Source],
    matched: Matched,
    opened: Mapping[str, Tensors],
    stored: Mapping[str, Mapping[str, Any]],
    options: GraftOptions,
    report: Report,
) -> None:
    """`stored` is each stored residual's sample of its base. Raises for inputs that do not belong together."""

    def probes(ours: Tensors, role: str, among: Sequence[str] = report.grafted) -> list[lineage.Probe]:
        # By tensor, since matching may have changed the names.
        sample = stored.get(role, {}).get("values", {})
        base_values = {opened[role][name]: numbers for name, numbers in sample.items() if name in opened[role]}
        return _probes({name: ours[name] for name in among}, matched.operands, role, base_values)

    def note(mismatch: str | None, doubt: str | None = None) -> None:
        if mismatch and not options.allow_unrelated:
            raise InputError(f"{mismatch} To graft all the same, pass --allow-unrelated.")
        if (warning := mismatch or doubt) and warning not in report.warnings:
            report.doubtful_lineage = True
            report.warnings.append(warning)

    main = "residual" if "residual" in sources else "instruct"
    origin = sources["residual" if main == "residual" else "base"].location
    for role in (role for role in sources if kind_of(role) == "checkpoint"):
        ours, name = matched.operands.get(role, matched.target), sources[role].location
        found = probes(ours, main, [each for each in report.grafted if each in ours])
        mismatch = lineage.mismatch(found, name, origin, stored=main == "residual")
        note(mismatch, why_swapped(sources) or lineage.doubt(found, name))
    for role, plus in options.plus_by_role.items():
        needed = [matched.operands[each] for each in (role, "base") if each in matched.operands]
        names = lineage.probed_names(
            {name: matched.target[name] for name in report.grafted if all(name in each for each in needed)}
        )
        further = probes(matched.target, role, names)
        note(lineage.further_mismatch(further, plus.location, stored=plus.kind == "residual"))
        if not options.scale:
            continue
        residuals = [[_residual(matched.operands, each, name) for name in names] for each in (role, main)]
        if share := lineage.held_share(*residuals):
            report.warnings.append(
                f"{plus.location} descends from the instruct model: it holds {share:.0%} of the instruction residual, "
                "which then counts twice. To add only what it learned after that, store that with "
                "`regraft extract --base INSTRUCT --instruct MODEL`, and give it as --plus-residual."
            )


def why_swapped(sources: Mapping[str, Source]) -> str | None:
    """Values cannot tell: I − B and B − I are equally plausible residuals."""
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


def _residual(operands: Mapping[str, Tensors], role: str, name: str) -> Sequence[float]:
    if kind_of(role) == "residual":
        return lineage.probe_values(operands[role][name])
    return lineage.probe_pair(operands[role][name], operands["base"][name], operands[role][name]).residual
