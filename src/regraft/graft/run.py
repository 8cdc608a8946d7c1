"""`regraft.graft_checkpoint`: plans one graft and writes it."""

import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

from regraft.checkpoints.layouts.registry import layout_of
from regraft.checkpoints.weights.blocks import Progress
from regraft.checkpoints.weights.compute import choose_kernel
from regraft.core.errors import UsageError, explaining_os_errors
from regraft.graft.execute import execute
from regraft.graft.manifest import Manifest
from regraft.graft.options import MOST_BLENDED, GraftOptions, Plus, Rule, Side, SpecialTokenRows
from regraft.graft.plan import plan_graft
from regraft.graft.sources import Name, ResidualSource, Source
from regraft.graft.undo.cleaned import graft_named, locate_checkpoint


def graft_checkpoint(
    checkpoint: Name | Sequence[Name],
    out: Name,
    *,
    residual: Name | None = None,
    base: Name | None = None,
    instruct: Name | None = None,
    scale: float = GraftOptions.scale,
    domain_scale: float = GraftOptions.domain_scale,
    plus: Iterable[Mapping[str, Any]] = (),
    save_dtype: str = GraftOptions.save_dtype,
    rules: Iterable[Mapping[str, Any]] = (),
    allow_partial: bool = GraftOptions.allow_partial,
    allow_unrelated: bool = GraftOptions.allow_unrelated,
    rope: Side = GraftOptions.rope,
    special_token_rows: SpecialTokenRows = GraftOptions.special_token_rows,
    device: str | None = None,
    progress: Progress | None = None,
) -> Manifest:
    """Adds the instruction residual to `checkpoint`, and writes a model that is ready to chat to `out`.

    Give either a stored `residual`, or both `base` and `instruct`. Each is a folder or a hub id. With none of them, a
    Megatron checkpoint is only exported. A checkpoint that was cleaned up is read through its undo record.

    A rule is a mapping such as `{"match": "*.mlp.*", "scale": 0.8}` or `{"match": "lm_head.*", "keep": "instruct"}`.
    The first rule that fits a tensor applies. Several checkpoints are averaged, and `domain_scale` scales what training
    changed. `plus` lists further residuals, each a mapping such as `{"model": "safety", "scale": 0.5}` or `{"residual":
    "reasoning"}`.

    `progress` is called with the bytes done and the total. A failure raises RegraftError, and leaves `out` as it was.
    """
    try:
        parsed_rules = tuple(Rule(**rule) for rule in rules)
    except TypeError:
        raise UsageError("a rule is a mapping with the key `match`, and either `keep` or `scale`") from None
    options = GraftOptions(
        scale=scale,
        domain_scale=domain_scale,
        plus=tuple(map(further_residual, plus)),
        save_dtype=save_dtype,
        rules=parsed_rules,
        allow_partial=allow_partial,
        allow_unrelated=allow_unrelated,
        rope=rope,
        special_token_rows=special_token_rows,
    )
    names = [checkpoint] if isinstance(checkpoint, str | os.PathLike) else list(checkpoint)
    if not 1 <= len(names) <= MOST_BLENDED:
        raise UsageError(
            f"a graft is made from one checkpoint or the average of several: name from 1 to {MOST_BLENDED} "
            f"checkpoints, not {len(names)}"
        )
    with explaining_os_errors(out):
        may_export = len(names) == 1 and layout_of(Path(names[0]).expanduser()).is_exportable
        residual_source = ResidualSource.locate(residual, base, instruct, options, may_export)
        first, *others = (locate_checkpoint(name, residual_source, graft_named(name)) for name in names)
        plan = plan_graft(first, residual_source, options, averaged_with=others)
        return execute(plan, Path(out).expanduser(), choose_kernel(device), progress)


def further_residual(given: object) -> Plus:
    """Returns the extra residual that an item of `plus`, such as `{"model": "safety", "scale": 0.5}`, describes."""
    kinds: tuple[Literal["model", "residual"], ...] = ("model", "residual")
    for kind in kinds:
        if isinstance(given, Mapping) and given.keys() - {"scale"} == {kind} and isinstance(given[kind], str | Path):
            return Plus(kind, Source.location_of(given[kind]), given.get("scale", Plus.scale))
    raise UsageError("a further residual is a mapping with the key `model` or `residual`, and perhaps `scale`")
