from pathlib import Path

from prefect import flow

from regraft.config import RunConfig, as_run_config
from regraft.settings import LocalPath
from regraft.tasks.merging import watch
from regraft.tasks.publishing import releasing, restored
from regraft.tasks.run import running
from regraft.tasks.training import preflight, training


@flow(name="train", persist_result=False)
def train(config: RunConfig | LocalPath, restart: bool = False) -> str:
    """Preflight and train. Nothing is grafted.

    Args:
        config: The run's settings, or the absolute path of their YAML file.
        restart: Move the checkpoints that are in `output_dir` aside, and start from the base model.
    """
    settings = as_run_config(config)
    request = settings.preflight_request(restart, graft=False)
    with running("train", request.job.root, settings, request.retention, request.suite) as run:
        report = preflight(run, request)
        if restored(run, settings):
            report = preflight(run, request)
        leads = settings.train.node_rank == 0
        with (
            releasing(run, Path(settings.output_dir), trained_here=True, allowed=leads),
            training(run, settings, report.batch, restart) as trainer,
        ):
            if leads:
                watch(run, "once", trainer)  # With no residual, it only backs up, prunes and reports.
    return run.summary
