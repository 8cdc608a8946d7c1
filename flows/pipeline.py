from pathlib import Path

from prefect import flow, get_run_logger

from regraft.config import RunConfig, as_run_config
from regraft.settings import LocalPath
from regraft.tasks.merging import prepare, watch
from regraft.tasks.publishing import releasing, restored
from regraft.tasks.run import running
from regraft.tasks.training import preflight, training


@flow(name="pipeline", persist_result=False)
def pipeline(config: RunConfig | LocalPath, restart: bool = False) -> str:
    """Preflight, train, and meanwhile graft, verify, score, publish and clean up each checkpoint.

    Args:
        config: The run's settings, or the absolute path of their YAML file.
        restart: Move the checkpoints that are in `output_dir` aside, and start from the base model.
    """
    settings = as_run_config(config)
    request = settings.preflight_request(restart)
    with running("pipeline", request.job.root, settings, request.retention, request.suite) as run:
        report = preflight(run, request)
        if restored(run, settings):
            report = preflight(run, request)
        leads = settings.train.node_rank == 0
        if not settings.model.grafts:
            what = "trains and exports" if request.graft else "trains"
            get_run_logger().warning("neither model.instruct nor model.residual is set, so this run only %s", what)
        if leads and request.graft:
            prepare(run, settings.model, may_export=True)
        with (
            releasing(run, Path(settings.output_dir), trained_here=True, allowed=leads),
            training(run, settings, report.batch, restart) as trainer,
        ):
            if leads:
                watch(run, "once", trainer)
    return run.summary
