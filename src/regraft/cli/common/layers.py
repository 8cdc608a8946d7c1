"""Gathers the settings of a command that works on a run's folder."""

import os
from argparse import Namespace
from functools import reduce
from pathlib import Path

from regraft.checkpoints.layouts.discovery import can_export
from regraft.cli.parser import GRAFT_OPTIONS, MODEL_OPTIONS, given
from regraft.core.storage import require_folder
from regraft.flows.config import (
    Layer,
    MergeConfig,
    assignment,
    entered,
    load_merge_config,
    merge_layer,
    overlay,
    section,
)
from regraft.graft.sources import ResidualSource
from regraft.run.stage import stages_of


def graft_flags(arguments: Namespace) -> Layer:
    """Returns the settings of the flags that name a graft's inputs and options."""
    return section("model", **given(arguments, *MODEL_OPTIONS)) | section("graft", **given(arguments, *GRAFT_OPTIONS))


def flag_layer(arguments: Namespace) -> Layer:
    named = graft_flags(arguments)
    named |= section("publish", **given(arguments, "release")) | section("merge", **given(arguments, "out"))
    return reduce(overlay, [*map(assignment, arguments.assignments), named])


def file_layer(arguments: Namespace) -> Layer:
    return merge_layer(Path(arguments.config)) if arguments.config else {}


def absolute_root(name: str) -> Path:
    return Path(os.path.abspath(Path(name).expanduser()))


def named_run(name: str, layers: list[Layer]) -> Path:
    """Returns the folder that serves as ROOT for the run that the user has named: `merge.out`, if that is set."""
    require_folder(root := absolute_root(name))
    return entered(root, layers)


def checked_config(root: Path, layers: list[Layer]) -> MergeConfig:
    """Loads the settings for a run's folder, and checks them, so that mistakes show before a Prefect server starts."""
    config = load_merge_config(root, layers)
    if config.model.grafts or not can_export(root):
        ResidualSource.check_names(
            config.model.residual, config.model.base, config.model.instruct, config.graft.options()
        )
    for stage in stages_of(context := config.merge_context(root, "once")):
        stage.check_settings(context)
    return config
