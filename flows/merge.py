from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Literal

from prefect import flow
from pydantic import WithJsonSchema

from regraft.checkpoints.layouts.discovery import can_export
from regraft.core.settings import LocalPath, PathOrHubId
from regraft.core.storage import require_folder
from regraft.flows.config import MergeConfig, as_layer, entered, load_merge_config, section, with_cleanup
from regraft.run.entering import SavesBelowError
from regraft.tasks.driver import for_each_checkpoint
from regraft.tasks.ending import orderly
from regraft.tasks.publishing import check_destinations, holding_destinations, releasing
from regraft.tasks.run import only_scheduled_merge, running
from regraft.tasks.stages import resolve_inputs

# The form of a deployment shows one box, and not a field for each setting. They are checked when the run starts.
Settings = Annotated[MergeConfig, WithJsonSchema({"type": "object", "title": "Settings as JSON"})]


@flow(name="merge", persist_result=False)
@orderly
def merge(
    root: LocalPath,
    *,
    base: PathOrHubId | None = None,
    instruct: PathOrHubId | None = None,
    watch: bool = False,
    cleanup: bool | None = None,
    residual: PathOrHubId | None = None,
    scale: float | Literal["auto"] | None = None,
    save_dtype: str | None = None,
    scheduled: bool = False,
    config: LocalPath | Settings | None = None,
    redo_final: bool = False,
    domain_scale: float | None = None,
    out: LocalPath | None = None,
) -> str:
    """Graft, verify, score, publish and clean up every checkpoint under a folder.

    What is left out comes from the last merge or run in that folder.

    Args:
        root: The run's folder, which holds the checkpoints, as an absolute path.
        residual: A stored residual, in place of the two models: an absolute path or a hub id.
        base: The base model that was trained: an absolute path or a hub id.
        instruct: Its instruct sibling: an absolute path or a hub id.
        scale: How much of the residual to add, or auto.
        save_dtype: bf16, fp16 or fp32.
        watch: Keep looking for new checkpoints, until the trainer has ended and the idle limit has passed.
        cleanup: Delete what the retention policy allows. Left out: only if there is a `retention` section.
        scheduled: Succeed when nothing is ready, and yield to a scheduled merge that is still at work.
        config: Further settings: the absolute path of their YAML file, or JSON.
        redo_final: Also graft again what is cleaned up, from its undo record, if today's inputs or settings differ.
        domain_scale: How much of what training changed to keep. Further residuals go in `config`, as `graft.plus`.
        out: Keep the grafts in this folder, and write nothing into the trainer's: an absolute path.
    """
    given = section("model", residual=residual, base=base, instruct=instruct)
    given |= section("graft", scale=scale, domain_scale=domain_scale, save_dtype=save_dtype)
    layers = [as_layer(config), given | section("merge", out=out)]
    folder = entered(Path(root), layers) if watch or Path(root).is_dir() else Path(root)
    settings = with_cleanup(load_merge_config(folder, layers), cleanup)
    context = settings.merge_context(folder, "scheduled" if scheduled else "watch" if watch else "once")
    with running("merge", replace(context, redo_final=redo_final), settings.notify) as run, releasing(run, folder):
        if scheduled or not watch:  # A watch may start before its trainer does.
            require_folder(folder)
        checked = [check_destinations(run.context)] if settings.publish.destinations and not scheduled else []
        with only_scheduled_merge(folder) if scheduled else nullcontext(True) as is_alone, holding_destinations(run):
            if is_alone:
                may_export = not settings.model.grafts and can_export(folder)
                try:
                    for_each_checkpoint(run, resolve_inputs(run.context, may_export, after=checked))
                except SavesBelowError:
                    below = replace(run.context, root=entered(folder, layers))
                    for_each_checkpoint(run, resolve_inputs(below, may_export, after=checked))
    return run.summary
