"""`regraft tune`: searches a run for its best blend."""

from argparse import Namespace

from regraft.cli.common.flows import run_flow
from regraft.cli.common.layers import checked_config, file_layer, flag_layer, named_run
from regraft.cli.parser import given
from regraft.flows.config import section


def tune(arguments: Namespace) -> None:
    root = named_run(arguments.root, [file_layer(arguments), flag_layer(arguments)])
    own = section("evaluate", **given(arguments, "domain", "general", "questions", "quick"))
    own["tune"] = given(arguments, "trials", "minutes", "metric")
    run_flow(
        "tune",
        root,
        arguments,
        root=str(root),
        config=checked_config(root, [file_layer(arguments), flag_layer(arguments), own]),
    )
