"""`regraft schedule`: adds, removes and lists scheduled merges."""

from argparse import Namespace
from functools import reduce
from pathlib import Path

from regraft.cli.common.layers import absolute_root, checked_config, file_layer, flag_layer, named_run
from regraft.cli.common.terminal import print_table
from regraft.core.errors import UsageError
from regraft.flows.config import MergeConfig, overlay, validated


def schedule(arguments: Namespace) -> None:
    if (arguments.root is None) != bool(arguments.list):
        raise UsageError("give either ROOT, to add or --remove its schedule, or --list")
    from regraft.tasks import schedules

    if arguments.list:
        rows = [
            [
                entry.root,
                entry.when,
                "on" if entry.active else "paused",
                "yes" if entry.parameters.get("cleanup") else "-",
            ]
            for entry in schedules.listed()
        ]
        print_table([["ROOT", "WHEN", "STATE", "--CLEANUP"], *sorted(rows)] if rows else [["no ROOT has a schedule"]])
        return
    root = absolute_root(arguments.root)
    if arguments.remove:
        schedules.remove(str(root))
        print(f"{schedules.SCHEDULED} no longer merges {root}")
        return
    layers = [file_layer(arguments), flag_layer(arguments)]
    checked_config(named_run(arguments.root, layers), layers)
    # Only what was given, so that each run takes the rest from what ROOT remembers on its day.
    config = validated(MergeConfig, reduce(overlay, layers), Path.cwd(), "the settings")
    parameters = {"root": str(root), "cleanup": arguments.cleanup}
    schedules.add(parameters | {"config": config.model_dump(mode="json", exclude_unset=True)}, arguments.cron)
    print(f"{schedules.SCHEDULED} now merges {root} at `{arguments.cron}`, in UTC")
