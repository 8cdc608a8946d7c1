"""What `run`, `train` and `preflight` share: loading a run's config, and starting its flow."""

from argparse import Namespace
from collections.abc import Sequence
from functools import reduce
from pathlib import Path

from regraft.cli.common.flows import outlive_the_terminal, run_flow
from regraft.cli.common.variables import megatron_variables
from regraft.core.config_files import read_document
from regraft.flows.config import Layer, RunConfig, assignment, load_run_config, overlay, section
from regraft.train.launch.backends import backend_of


def run_config(arguments: Namespace, variables: Sequence[Layer] = (), flags: Sequence[Layer] = ()) -> RunConfig:
    """Loads the run's config. Variables override the file, `--set` overrides variables, and flags override all."""
    path = Path(arguments.config).expanduser() if arguments.config else None
    release = section("publish", release=arguments.release)
    return load_run_config(path, [*variables, *map(assignment, arguments.assignments), *flags, release])


def megatron_layers(arguments: Namespace, flags: Sequence[Layer] = ()) -> list[Layer]:
    """Returns the settings that Megatron's environment variables give, if the config's launcher is Megatron.

    Other launchers give other meanings to the same variable names.
    """
    given: Layer = reduce(overlay, [*map(assignment, arguments.assignments), *flags], {})
    train = overlay(read_document(Path(arguments.config).expanduser()) if arguments.config else {}, given).get("train")
    return [megatron_variables(given)] if isinstance(train, dict) and train.get("launcher") == "megatron" else []


def start_flow(flow: str, config: RunConfig, arguments: Namespace) -> None:
    """Runs the named flow, or with `--dry-run` prints what it would do."""
    restart = bool(arguments.restart)
    if arguments.dry_run:
        from regraft.tasks.preflight.dry_run import describe_run

        print(describe_run(config.preflight_request(restart, graft=flow == "pipeline")))
        return
    backend_of(config.job()).place()  # Refuses settings that clash, before a Prefect server is started.
    outlive_the_terminal()
    run_flow(flow, config.job().root, arguments, config=config, restart=restart)
