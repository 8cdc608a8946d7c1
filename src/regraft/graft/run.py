"""`regraft.graft_checkpoint`."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, Literal

from regraft.errors import UsageError, explaining_os_errors
from regraft.graft.execute import execute
from regraft.graft.manifest import Manifest
from regraft.graft.options import GraftOptions, Rule, Side
from regraft.graft.plan import plan_graft
from regraft.graft.sources import Name, ResidualSource
from regraft.graft.undo.cleaned import locate_checkpoint
from regraft.layouts.registry import layout_of
from regraft.weights.blocks import Progress
from regraft.weights.compute import choose_kernel


def graft_checkpoint(
    checkpoint: Name,
    out: Name,
    *,
    residual: Name | None = None,
    base: Name | None = None,
    instruct: Name | None = None,
    scale: float = 1.0,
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
    A checkpoint that was cleaned up is read through its undo record.
    With no residual, a Megatron checkpoint is only exported.
    `progress` is called with the bytes done and the total. Raises RegraftError, and then `out` is as it was.
    """
    try:
        parsed_rules = tuple(Rule(**rule) for rule in rules)
    except TypeError:
        raise UsageError("a rule is a mapping with the key `match`, and either `keep` or `scale`") from None
    options = GraftOptions(scale, save_dtype, parsed_rules, allow_partial, allow_unrelated, rope, special_token_rows)
    with explaining_os_errors(out):
        residual_source = ResidualSource.locate(
            residual, base, instruct, options, layout_of(Path(checkpoint).expanduser()).is_exportable
        )
        plan = plan_graft(locate_checkpoint(checkpoint, residual_source), residual_source, options)
        return execute(plan, Path(out).expanduser(), choose_kernel(device), progress)
