from contextlib import nullcontext
from pathlib import Path
from typing import Literal

from prefect import flow

from regraft.config import MergeConfig, as_layer, load_merge_config, section, with_cleanup
from regraft.layouts.megatron import is_megatron_run
from regraft.merging.work import only_scheduled_merge
from regraft.settings import LocalPath, PathOrHubId
from regraft.storage import require_folder
from regraft.tasks import merging
from regraft.tasks.publishing import check_destinations, releasing
from regraft.tasks.run import running


@flow(name="merge", persist_result=False)
def merge(
    root: LocalPath,
    residual: PathOrHubId | None = None,
    base: PathOrHubId | None = None,
    instruct: PathOrHubId | None = None,
    scale: float | Literal["auto"] | None = None,
    save_dtype: str | None = None,
    watch: bool = False,
    cleanup: bool | None = None,
    scheduled: bool = False,
    config: MergeConfig | LocalPath | None = None,
    redo_final: bool = False,
) -> str:
    """Graft, verify, score, publish and clean up every checkpoint under a folder.

    What is left out comes from its regraft-run.json.

    Args:
        root: The run's folder, as an absolute path.
        residual: A stored residual: an absolute path or a hub id.
        base: The base model.
        instruct: The instruct model.
        scale: How much of the residual to add, or auto.
        save_dtype: bf16, fp16 or fp32.
        watch: Keep looking for new checkpoints, until the idle limit.
        cleanup: Delete what the retention policy allows deleting. Left out: only if there is a `retention` section.
        scheduled: Succeed when nothing is ready, and yield to a scheduled merge that is still at work.
        config: Further settings, or the absolute path of their YAML file.
        redo_final: Also graft again what is cleaned up, from its undo record, if today's inputs or settings differ.
    """
    given = section("model", residual=residual, base=base, instruct=instruct)
    given |= section("graft", scale=scale, save_dtype=save_dtype)
    settings = with_cleanup(load_merge_config(Path(root), [as_layer(config), given]), cleanup)
    with running("merge", Path(root), settings, settings.retention, settings.suite(Path(root))) as run:
        run.should_notify, run.work.redo_final = not scheduled, redo_final
        run.release_pending &= not scheduled  # A schedule has no end.
        if scheduled or not watch:  # A watch may start before its trainer does.
            require_folder(run.work.root)
        if settings.publish.destinations and not scheduled:
            check_destinations(run)
        with only_scheduled_merge(run.work.root) if scheduled else nullcontext(True) as is_alone:
            if is_alone:
                merging.prepare(run, settings.model, may_export=is_megatron_run(run.work.root))
                with releasing(run, run.work.root, trained_here=False):
                    merging.watch(run, "scheduled" if scheduled else "watch" if watch else "once")
    return run.summary
