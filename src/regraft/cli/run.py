"""`regraft run`: trains, and grafts each checkpoint meanwhile."""

from argparse import Namespace

from regraft.cli.common.training import megatron_layers, run_config, start_flow


def run(arguments: Namespace) -> None:
    start_flow("pipeline", run_config(arguments, megatron_layers(arguments)), arguments)
