from prefect import flow

from regraft.core.settings import LocalPath
from regraft.flows.config import RunConfig, as_run_config
from regraft.flows.pipeline import train_and_graft
from regraft.tasks.ending import orderly


@flow(name="train", persist_result=False)
@orderly
def train(config: RunConfig | LocalPath, restart: bool = False) -> str:
    """Preflight and train. Nothing is grafted.

    Args:
        config: The run's settings, or the absolute path of their YAML file.
        restart: Move the checkpoints that are in `output_dir` aside, and start from the base model.
    """
    return train_and_graft("train", as_run_config(config), restart, graft=False)
