"""`regraft.graft_checkpoint`."""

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
from regraft.graft.options import MOST_BLENDED, GraftOptions, Plus, Rule, Side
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
    scale: float = 1.0,
    domain_scale: float = 1.0,
    plus: Iterable[Mapping[str, Any]] = (),
    save_dtype: str = "bf16",
    rules: Iterable[Mapping[str, Any]] = (),
    allow_partial: bool = False,
    allow_unrelated: bool = False,
    rope: Side = "checkpoint",
    special_token_rows: Literal["graft", "instruct"] = "graft",
    device: str | None = None,
    progress: Progress | None = None,
) -> Manifest:
    """Add the instruction residual to `checkpoint`, and write a model that is ready to chat to `out`.

    Give a stored `residual`, or `base` and `instruct`: each a folder or a hub id. A rule is a mapping such as
    `{"match": "*.mlp.*", "scale": 0.8}` or `{"match": "lm_head.*", "keep": "instruct"}`; the first that fits wins.
    Several checkpoints are averaged, and `domain_scale` scales what training changed. `plus` are further residuals,
    each a mapping such as `{"model": "safety", "scale": 0.5}` or `{"residual": "reasoning"}`.
    A checkpoint that was cleaned up is read through its undo record.
    With no residual, a Megatron checkpoint is only exported.
    `progress` is called with the bytes done and the total. Raises RegraftError, and then `out` is as it was.
    """
    try:
        parsed_rules = tuple(Rule(**rule) for rule in rules)
    except TypeError:
        raise UsageError("a rule is a mapping with the key `match`, and either `keep` or `scale`") from None
    settings = scale, save_dtype, parsed_rules, allow_partial, allow_unrelated, rope, special_token_rows
    options = GraftOptions(*settings, domain_scale=domain_scale, plus=tuple(map(further_residual, plus)))
    names = [checkpoint] if isinstance(checkpoint, str | os.PathLike) else list(checkpoint)
    if not 1 <= len(names) <= MOST_BLENDED:
        raise UsageError(f"name from 1 to {MOST_BLENDED} checkpoints, not {len(names)}")
    with explaining_os_errors(out):
        may_export = len(names) == 1 and layout_of(Path(names[0]).expanduser()).is_exportable
        residual_source = ResidualSource.locate(residual, base, instruct, options, may_export)
        first, *others = (locate_checkpoint(name, residual_source, graft_named(name)) for name in names)
        plan = plan_graft(first, residual_source, options, averaged_with=others)
        return execute(plan, Path(out).expanduser(), choose_kernel(device), progress)


def further_residual(given: object) -> Plus:
    kinds: tuple[Literal["model", "residual"], ...] = ("model", "residual")
    for kind in kinds:
        if isinstance(given, Mapping) and given.keys() - {"scale"} == {kind} and isinstance(given[kind], str | Path):
            return Plus(kind, Source.location_of(given[kind]), given.get("scale", 1.0))
    raise UsageError("a further residual is a mapping with the key `model` or `residual`, and perhaps `scale`")
