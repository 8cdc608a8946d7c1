"""Decides, tensor by tensor, how a graft is computed from its inputs, and collects every reason why it cannot be."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

from regraft.checkpoints.weights.dtypes import F32, SAVE_DTYPES
from regraft.checkpoints.weights.recipe import Formula, OutputTensor, Span
from regraft.checkpoints.weights.tensors import Shape, Tensor
from regraft.core.errors import InputError
from regraft.core.formatting import counted, few, shape_text
from regraft.graft.blend import Blend
from regraft.graft.config.agreement import is_in_a_tower
from regraft.graft.manifest import Report
from regraft.graft.matching import Matched
from regraft.graft.names import in_absent_submodules, is_computed_buffer, is_vocabulary, needs_residual
from regraft.graft.options import GraftOptions, kind_of
from regraft.graft.rows import Origin, Rows, describe_rows, plan_rows
from regraft.graft.tokenizer import ChatTokenizer

_PROBLEMS_SHOWN = 5


def shape_problem(name: str, ours: Tensor, theirs: Tensor, role: str) -> str | None:
    """Returns why the checkpoint's tensor `ours` does not match `theirs`, from the input with `role`, or None.

    Only an embedding or a head is allowed to differ in shape, and only in its number of rows.
    """
    if ours.shape == theirs.shape or (is_vocabulary(name) and _differ_only_in_rows(ours, theirs)):
        return None if theirs.dtype.floating else f"{name} is {theirs.dtype.torch_name} in {theirs.origin}."
    if ours.shape == (0,):
        return f"{name} is empty, as ZeRO-3 saves it ungathered. Copy `latest` and the shards' folder beside it."
    owner = {"residual": "the residual's", "model": "the further model's"}.get(kind_of(role), f"the {role} model's")
    return (
        f"{name} is {shape_text(ours.shape)}, {owner} is {shape_text(theirs.shape)} ({theirs.origin}). "
        "Is one of them for another model size?"
    )


def _differ_only_in_rows(ours: Tensor, theirs: Tensor) -> bool:
    return (
        bool(ours.count and theirs.count)
        and len(ours.shape) == len(theirs.shape)
        and ours.shape[1:] == theirs.shape[1:]
    )


def refusal(subject: object, problems: list[str]) -> InputError:
    """Returns one error that lists the problems found in `subject`, or the first and last few if there are many."""
    if len(problems) == 1:
        return InputError(f"{subject}: {problems[0]}")
    shown = problems if len(problems) <= _PROBLEMS_SHOWN else [*problems[: _PROBLEMS_SHOWN - 2], "…", *problems[-2:]]
    return InputError("\n  ".join([f"{subject}: {len(problems)} mismatches:", *shown]))


@dataclass
class Recipes:
    """Decides how each tensor of a graft is computed from the checkpoint, the residual and any other inputs.

    What becomes of each tensor is noted in `report`, which goes into the graft's manifest. Each reason why the graft
    cannot be made is added to `problems`.
    """

    matched: Matched
    options: GraftOptions
    blend: Blend
    tokenizer: ChatTokenizer
    fp32_names: Collection[str]
    # The vocabulary size of a stored residual's base, if known. Later rows hold the instruct model's own values.
    base_rows: int | None
    report: Report
    problems: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        self._roles = ("residual",) if "residual" in self.matched.operands else ("base", "instruct")
        self._instruct: Mapping[str, Tensor] = self.matched.operands.get("instruct", {})
        self._without_residual: list[str] = []

    def build(self, extra_layers: range, *, without_towers: bool) -> list[OutputTensor]:
        """Returns how to compute each tensor of the graft. It is usable only if `problems` is empty afterwards."""
        outputs = [self._recipe(name, tensor) for name, tensor in self.matched.target.items()]
        outputs += self._place_strays(extra_layers, without_towers)
        if self._without_residual:
            count = counted(len(self._without_residual), "weight tensor")
            self.half_graft(f"no residual for {count}: {few(self._without_residual)}.")
        if not (self.report.grafted or self.report.partly_grafted or self.problems):
            self.problems.append(
                "no tensor would get a residual. Is the residual for another model, or do the rules keep every tensor?"
            )
        return outputs

    def _recipe(self, name: str, ours: Tensor) -> OutputTensor:
        rule = self.options.rule_for(name)
        keep = rule.keep if rule else None
        roles = ("instruct",) if keep == "instruct" else self._roles
        operands = {role: self.matched.operands[role][name] for role in roles if name in self.matched.operands[role]}
        if not ours.dtype.floating:
            return self._copy(name, ours, self.report.passed_through)
        if keep == "checkpoint" and not (is_vocabulary(name) and len(operands) == len(roles)):
            self.report.passed_through.append(name)
            return self._output(name, ours, ours.shape, [self.blend.mean(name, 0, ours.count, ours)])
        if len(operands) < len(roles):
            if keep == "instruct":
                self.problems.append(f"{name} is to be kept from the instruct model, which lacks it. Narrow the rule.")
            elif needs_residual(name, ours):
                self._without_residual.append(name)
            spans = self.blend.grafted(name, 0, ours.count, ours, (), 0)
            if spans[0].terms:
                self.report.partly_grafted[name] = "blended, with no instruction residual"
            else:
                self.report.passed_through.append(name)
            return self._output(name, ours, ours.shape, spans)
        for role, theirs in operands.items():
            if problem := shape_problem(name, ours, theirs, role):
                self.problems.append(problem)
                return self._copy(name, ours, [])
        scale = self.options.scale if rule is None or rule.scale is None else rule.scale
        if is_vocabulary(name) and ours.shape and ours.count:
            return self._vocabulary_recipe(name, ours, operands, keep or "grafted", scale)
        if keep == "instruct":
            return self._copy(name, operands["instruct"], self.report.from_instruct)
        self.report.grafted.append(name)
        spans = self.blend.grafted(name, 0, ours.count, ours, [*operands.values()], scale)
        return self._output(name, ours, ours.shape, spans)

    def _vocabulary_recipe(
        self, name: str, ours: Tensor, operands: dict[str, Tensor], shared: Origin, scale: float
    ) -> OutputTensor:
        tuned = operands.get("instruct") or operands["residual"]
        rows, tuned_rows = ours.shape[0], tuned.shape[0]
        needed = self.tokenizer.instruct_size > rows
        if "residual" in operands:
            base_rows = self.base_rows or (min(rows, tuned_rows) if needed else tuned_rows)
            grow = rows >= base_rows
        else:
            base_rows = operands.get("base", ours).shape[0]
            grow = needed or ("base" in operands and tuned_rows > base_rows)
        special: Collection[int] = ()
        if self.options.special_token_rows == "instruct" and name in self._instruct:
            if problem := shape_problem(name, ours, self._instruct[name], "instruct"):
                self.problems.append(problem)
            special = {row for row in self.tokenizer.special_tokens if row < self._instruct[name].shape[0]}
        runs = plan_rows(
            rows,
            base_rows,
            tuned_rows,
            grow=grow,
            shared=shared,
            checkpoint_only=self.tokenizer.checkpoint_only_ids,
            take_instruct=special,
        )
        self._report_rows(name, runs)
        width = ours.count // rows
        spans: list[Span] = []
        for start, stop, origin in runs:
            if origin == "grafted":
                spans += self.blend.grafted(name, start * width, stop * width, ours, [*operands.values()], scale)
            elif origin == "checkpoint":
                spans.append(self.blend.mean(name, start * width, stop * width, ours))
            else:
                source = self._instruct[name] if start in special else tuned
                spans.append(Span(start * width, stop * width, Formula.COPY, (source,)))
        for role in self.blend.unused_rows(name, spans):
            location = self.options.plus_by_role[role].location
            self.report.warnings.append(
                f"{name}: the last rows of {location} are left out, because another input lacks those rows."
            )
        return self._output(name, ours, (runs[-1].stop, *ours.shape[1:]), spans)

    def _report_rows(self, name: str, runs: list[Rows]) -> None:
        if len(runs) > 1:
            self.report.partly_grafted[name] = describe_rows(runs)
            return
        report = self.report
        lists = {"grafted": report.grafted, "checkpoint": report.passed_through, "instruct": report.from_instruct}
        lists[runs[0].origin].append(name)

    def _place_strays(self, extra_layers: range, without_towers: bool) -> list[OutputTensor]:
        """Returns the tensors, such as a vision tower's, that the graft copies from the instruct model alone.

        Every other tensor that only the residual, the base or the instruct model has is listed in the report as
        dropped.
        """
        target = self.matched.target
        strays = {
            name: tensor
            for role in self._roles
            for name, tensor in self.matched.operands[role].items()
            if name not in target
        }
        in_submodules = in_absent_submodules(strays, target, extra_layers)
        outputs, unmatched = [], []
        for name, tensor in strays.items():
            rule = self.options.rule_for(name)
            keep = rule.keep if rule else None
            has_a_place = name in in_submodules and not (without_towers and is_in_a_tower(name))
            carried = keep == "instruct" or (keep is None and has_a_place and "instruct" in self._roles)
            if carried and name in self._instruct:
                outputs.append(self._copy(name, self._instruct[name], self.report.from_instruct))
                continue
            self.report.dropped.append(name)
            if not (keep or name in in_submodules or is_computed_buffer(name) or not tensor.dtype.floating):
                unmatched.append(name)
        if unmatched:
            count, origin = counted(len(unmatched), "tensor"), strays[unmatched[0]].origin
            self.half_graft(f"no tensor of the checkpoint matches {count} of {origin}: {few(unmatched)}.")
        return outputs

    def half_graft(self, problem: str) -> None:
        """Records that the graft is partial, because a tensor of one input has no counterpart in another.

        With `allow_partial` this is a warning in the report. Otherwise it is added to `problems`, which refuses the
        graft.
        """
        if self.options.allow_partial:
            self.report.partial = True
            self.report.warnings.append(f"the graft is partial: {problem}")
        else:
            self.problems.append(
                f"{problem} Is the residual for another model? If a partial graft is what you want, "
                "name the tensors with --keep-checkpoint, or pass --allow-partial."
            )

    def _copy(self, name: str, source: Tensor, listed_in: list[str]) -> OutputTensor:
        listed_in.append(name)
        return self._output(name, source, source.shape, [Span(0, source.count, Formula.COPY, (source,))])

    def _output(self, name: str, source: Tensor, shape: Shape, spans: list[Span]) -> OutputTensor:
        dtype = SAVE_DTYPES[self.options.save_dtype] if source.dtype.floating else source.dtype
        if dtype.floating and dtype != F32 and name in self.fp32_names:
            dtype = F32
            self.report.kept_in_fp32.append(name)
        return OutputTensor(name, dtype, shape, tuple(spans))
