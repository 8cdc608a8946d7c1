"""Checks that a blend's other checkpoints, extra residuals and base model match the first checkpoint's tensors."""

from collections.abc import Iterator, Mapping

from regraft.checkpoints.weights.tensors import Tensors
from regraft.core.errors import InputError
from regraft.core.formatting import counted, few, shape_text
from regraft.graft.matching import Matched
from regraft.graft.names import in_absent_submodules, is_computed_buffer, needs_residual
from regraft.graft.options import GraftOptions, kind_of
from regraft.graft.recipes import Recipes, refusal, shape_problem
from regraft.graft.sources import Source
from regraft.graft.tokenizer import plan_tokenizer
from regraft.graft.vocabulary import Tokenizer


def check_blend(recipes: Recipes, sources: Mapping[str, Source], extra_layers: range) -> None:
    """Raises InputError if a tensor's shape, or the token that an id stands for, differs between a blend's inputs.

    A missing or surplus tensor only makes the blend partial, and is reported to `recipes`.
    """
    matched, options, first = recipes.matched, recipes.options, sources["checkpoint"]
    for role in (role for role in matched.operands if kind_of(role) == "checkpoint"):
        if problems := [*_differences(matched.target, matched.operands[role]), *_other_tokens(first, sources[role])]:
            raise refusal(f"{sources[role].location} cannot be averaged with {first.location}", problems)
    further = [*options.plus_by_role]
    if options.needs_base_values and "residual" in sources:
        further.insert(0, "base")
    for role in further:
        theirs, source = matched.operands[role], sources[role]
        shared = (name for name, ours in matched.target.items() if name in theirs and ours.dtype.floating)
        shapes = (shape_problem(name, matched.target[name], theirs[name], role) for name in shared)
        if problems := list(filter(None, shapes)):
            raise refusal(first.location, problems)
        for gap in _gaps(matched, options, role, extra_layers):
            recipes.half_graft(f"{source.location} {gap}.")
        if role != "base":
            _check_tokens(first, sources.get("base"), source)
    places = [source.folder.resolve() for role, source in sources.items() if kind_of(role) == "checkpoint"]
    if twice := {str(place) for place in places if places.count(place) > 1}:
        recipes.report.warnings.append(f"{few(sorted(twice))} is named more than once, so it weighs more in the mean.")


def _differences(ours: Tensors, theirs: Tensors) -> Iterator[str]:
    if odd := sorted(name for name in ours.keys() ^ theirs.keys() if not is_computed_buffer(name)):
        yield f"only one of the two checkpoints has {few(odd)}. Are they of one run?"
    for name in (name for name in ours if name in theirs):
        if ours[name].shape != theirs[name].shape:
            shapes = f"{shape_text(theirs[name].shape)} and {shape_text(ours[name].shape)}"
            yield f"{name} is {shapes} in the two checkpoints. Are they of one run?"
        elif ours[name].dtype.floating != theirs[name].dtype.floating:
            yield f"{name} holds integers in only one of the two checkpoints."


def _other_tokens(first: Source, second: Source) -> Iterator[str]:
    ours, theirs = Tokenizer(first.settings), Tokenizer(second.settings)
    if not ours.has_same_tokens(theirs):
        clashes = (number for number, text in ours.tokens.items() if theirs.tokens.get(number, text) != text)
        if (number := next(clashes, None)) is not None:
            yield (
                f"token {number} is {theirs.tokens[number]!r} and {ours.tokens[number]!r} in the two checkpoints. "
                "Are they of one run?"
            )


def _gaps(matched: Matched, options: GraftOptions, role: str, extra_layers: range) -> Iterator[str]:
    """Yields messages about the checkpoint's tensors that the input with `role` lacks, and about its extra ones."""

    def is_kept(name: str) -> bool:
        return bool((rule := options.rule_for(name)) and rule.keep)

    target, theirs = matched.target, matched.operands[role]
    lacking = [name for name in target if name not in theirs and needs_residual(name, target[name])]
    if lacking := [name for name in lacking if not is_kept(name)]:
        yield f"lacks {counted(len(lacking), 'weight tensor')}: {few(lacking)}"
    strays = [name for name in theirs if name not in target and theirs[name].dtype.floating and not is_kept(name)]
    in_submodules = in_absent_submodules(strays, target, extra_layers)
    if strays := [name for name in strays if name not in in_submodules and not is_computed_buffer(name)]:
        yield f"has {counted(len(strays), 'tensor')} that the checkpoint lacks: {few(strays)}"


def _check_tokens(checkpoint: Source, base: Source | None, further: Source) -> None:
    """Raises InputError if the tokenizer of an extra (`plus`) model or residual conflicts with the checkpoint's."""
    try:
        plan_tokenizer(checkpoint.settings, base.settings if base else None, further.settings, {})
    except InputError as error:
        raise InputError(f"{further.location} cannot be added: {error}") from None
