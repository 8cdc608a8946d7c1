from pathlib import Path

from prefect import flow

from regraft.core.settings import LocalPath, PathOrHubId
from regraft.core.storage import require_folder
from regraft.flows.config import as_layer, entered, load_merge_config, section, with_cleanup
from regraft.flows.merge import Settings
from regraft.tasks.driver import for_each_checkpoint
from regraft.tasks.ending import orderly
from regraft.tasks.publishing import check_destinations, holding_destinations, releasing
from regraft.tasks.run import running
from regraft.tasks.stages import resolve_inputs


@flow(name="tune", persist_result=False)
@orderly
def tune(
    root: LocalPath,
    base: PathOrHubId | None = None,
    instruct: PathOrHubId | None = None,
    residual: PathOrHubId | None = None,
    domain: LocalPath | None = None,
    trials: int | None = None,
    minutes: float | None = None,
    config: LocalPath | Settings | None = None,
) -> str:
    """Search a run for its best blend; write it to `tuned`, and verify, score, export and publish it.

    What is left out comes from the last merge or run in that folder.

    Args:
        root: The run's folder, which holds the checkpoints, as an absolute path.
        base: The base model that was trained: an absolute path or a hub id.
        instruct: Its instruct sibling: an absolute path or a hub id.
        residual: A stored residual, in place of the instruct model: an absolute path or a hub id.
        domain: Held-out domain text, as an absolute path. Left out: the run's validation data.
        trials: The most blends to score.
        minutes: The most time that the trials may take together.
        config: Further settings: the absolute path of their YAML file, or JSON.
    """
    given = section("model", residual=residual, base=base, instruct=instruct) | section("evaluate", domain=domain)
    given |= {"tune": {}} | section("tune", trials=trials, minutes=minutes)
    layers = [as_layer(config), given]
    folder = entered(Path(root), layers) if Path(root).is_dir() else Path(root)
    settings = with_cleanup(load_merge_config(folder, layers), False)
    with running("tune", settings.merge_context(folder, "tune"), settings.notify) as run, releasing(run, folder):
        require_folder(folder)
        checked = [check_destinations(run.context)] if settings.publish.destinations else []
        with holding_destinations(run):
            for_each_checkpoint(run, resolve_inputs(run.context, may_export=False, after=checked))
    return run.summary
