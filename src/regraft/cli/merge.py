"""`regraft merge`: grafts every checkpoint of a run."""

import logging
import os
from argparse import Namespace

from regraft.cli.common.flows import run_flow
from regraft.cli.common.layers import absolute_root, checked_config, file_layer, flag_layer
from regraft.cli.common.variables import (
    cleanup_variable,
    merge_variables,
    root_variable,
    watch_variable,
)
from regraft.core.errors import UsageError
from regraft.core.storage import require_folder
from regraft.flows.config import entered

log = logging.getLogger(__name__)


def merge(arguments: Namespace) -> None:
    if not (name := arguments.root or root_variable()):
        raise UsageError("name the run's folder: `regraft merge ROOT`")
    flags = flag_layer(arguments)
    layers = [file_layer(arguments), merge_variables(flags), flags]
    watch = bool(arguments.watch if arguments.watch is not None else watch_variable())
    root = absolute_root(name)
    root = entered(root, layers) if watch or root.is_dir() else root
    config = checked_config(root, layers)
    cleanup = arguments.cleanup if arguments.cleanup is not None else cleanup_variable()
    if not watch:
        require_folder(root)
    if watch and not config.publish.release and (pod := os.environ.get("RUNPOD_POD_ID")):
        log.info(
            "RUNPOD_POD_ID=%s: the pod goes on running after `regraft merge --watch` ends. "
            "Add --release to stop the pod then",
            pod,
        )
    redo_final = bool(arguments.redo_final)
    run_flow(
        "merge", root, arguments, root=str(root), watch=watch, cleanup=cleanup, config=config, redo_final=redo_final
    )
