import logging
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

from prefect import flow

from regraft.core.settings import LocalPath
from regraft.flows.config import RunConfig, as_run_config
from regraft.run.entering import keep_apart
from regraft.tasks.driver import for_each_checkpoint
from regraft.tasks.ending import orderly
from regraft.tasks.policy import Ended
from regraft.tasks.publishing import holding_destinations, releasing, restore
from regraft.tasks.run import running
from regraft.tasks.stages import resolve_inputs
from regraft.tasks.training import preflight, synthesize, training
from regraft.train.launch.backends import run_fingerprint

log = logging.getLogger(__name__)


@flow(name="pipeline", persist_result=False)
@orderly
def pipeline(config: RunConfig | LocalPath, restart: bool = False) -> str:
    """Preflight, train, and meanwhile graft, verify, score, publish and clean up each checkpoint; then tune.

    Args:
        config: The run's settings, or the absolute path of their YAML file.
        restart: Move the checkpoints that are in `output_dir` aside, and start from the base model.
    """
    return train_and_graft("pipeline", as_run_config(config), restart, graft=True)


def train_and_graft(flow_name: str, config: RunConfig, restart: bool, *, graft: bool) -> str:
    """preflight ─► restore ─► synthesize ─► train, with each checkpoint's stages ─► tune ─► report ─► release"""
    request, leads = config.preflight_request(restart, graft=graft), config.train.node_rank == 0
    synthesized = config.preflight_request(restart, graft=graft, has_synthesized=True)
    with running(flow_name, config.context(synthesized), config.notify) as run:
        checked = preflight(run, request)
        with releasing(run, Path(config.output_dir), allowed=leads), ExitStack() as stack:
            if leads and config.merge.out:
                keep_apart(out := Path(config.merge.out), request.job.root)
                run.context = replace(run.context, root=out)
            if leads and config.publish.destinations:
                request.job.root.mkdir(parents=True, exist_ok=True)
                run.context = replace(run.context, run_fingerprint=run_fingerprint(request.job))
                stack.enter_context(holding_destinations(run))
                if (restored := restore(run.context, after=checked)).result():
                    checked = preflight(run, request, after=[restored])
            if leads and (synthesis := config.synthesis(restart)):
                written = synthesize(run, config.train, synthesis, after=checked)
                # Only now can the data and the questions be checked whole.
                checked = preflight(run, synthesized, after=[written])
            if graft and not config.model.grafts:
                what = "trains and exports" if request.graft else "trains"
                log.warning("neither model.instruct nor model.residual is set, so this run only %s", what)
            if leads and request.graft:
                inputs = resolve_inputs(run.context, may_export=True, after=[checked])
            else:  # Checkpoints are then only backed up, pruned and reported.
                inputs = Ended(checked.state, run.context)
            with training(run, request.job, config.for_run_file(), checked, restart) as is_training:
                if leads:
                    for_each_checkpoint(run, inputs, is_training)
                else:
                    run.summary = f"node {config.train.node_rank} has done its part"
    return run.summary
