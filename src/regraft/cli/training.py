"""run, train and preflight: the commands that take a run's config."""

import json
import os
import sys
from argparse import Namespace
from collections.abc import Sequence
from contextlib import redirect_stdout
from dataclasses import asdict
from functools import reduce
from pathlib import Path

from regraft import hub
from regraft.cli.flows import outlive_the_terminal, run_flow
from regraft.cli.parser import warn_of_repeat
from regraft.cli.secrets import secrets_from_blocks
from regraft.cli.variables import megatron_variables, variable
from regraft.config import Layer, RunConfig, assignment, load_run_config, nested, overlay, section
from regraft.config_files import parse_value, read_document
from regraft.errors import UsageError
from regraft.launch.backends import backend_of
from regraft.preflight.entry import preflight_checks
from regraft.settings import is_data_file


def run(arguments: Namespace) -> None:
    _start("pipeline", _config(arguments, _megatron_layers(arguments)), arguments)


def train(arguments: Namespace) -> None:
    named_by_flag = arguments.config is not None
    arguments.config = arguments.config or variable("DAIMON_CONFIG")
    if not arguments.config and not (arguments.model or arguments.assignments):
        raise UsageError("name a config, or give --model, --data and --output")
    flags = _flag_layers(arguments)
    variables = _megatron_layers(arguments, flags)
    if venv := variable("VENV_DIR"):
        variables.append(nested("train.venv", os.path.abspath(venv)))
    settings = _config(arguments, variables, flags).train
    if not settings.script:
        flags.append(nested("train.args", _trainer_arguments(arguments.others)))
    else:
        flags.append(nested("train.script_args", [*settings.script_args, *arguments.others]))
        if named_by_flag and (theirs := variable("DAIMON_CONFIG")):
            variables.append(nested("train.script_config", os.path.abspath(theirs)))
    _start("train", _config(arguments, variables, flags), arguments)


def preflight(arguments: Namespace) -> None:
    config = _config(arguments, _megatron_layers(arguments))
    # Libraries print as they load, and the JSON must stand alone.
    with redirect_stdout(sys.stderr), secrets_from_blocks(config.publish.secrets):
        report = preflight_checks(config.preflight_request(bool(arguments.restart)))
    if arguments.json:
        findings = [asdict(finding) for finding in report.findings]
        print(json.dumps({"ok": not report.errors, "findings": findings, "predicted": report.predicted}, indent=2))
    else:
        for finding in report.findings:
            print(f"{finding.level:8}{finding}")
    report.raise_if_failed(listing=False)


def _config(arguments: Namespace, variables: Sequence[Layer] = (), flags: Sequence[Layer] = ()) -> RunConfig:
    path = Path(arguments.config).expanduser() if arguments.config else None
    release = section("publish", release=arguments.release)
    return load_run_config(path, [*variables, *map(assignment, arguments.assignments), *flags, release])


def _megatron_layers(arguments: Namespace, flags: Sequence[Layer] = ()) -> list[Layer]:
    """Names such as LR and NODE_RANK mean other things to other launchers."""
    given: Layer = reduce(overlay, [*map(assignment, arguments.assignments), *flags], {})
    train = overlay(read_document(Path(arguments.config).expanduser()) if arguments.config else {}, given).get("train")
    return [megatron_variables(given)] if isinstance(train, dict) and train.get("launcher") == "megatron" else []


def _flag_layers(arguments: Namespace) -> list[Layer]:
    """Paths in flags start from the working folder, not from the config's."""
    data = arguments.data
    values = {
        "model.base": arguments.model and hub.anchored(arguments.model),
        "data.train": data and (os.path.abspath(data) if is_data_file(data) else hub.anchored(data)),
        "output_dir": arguments.output and os.path.abspath(arguments.output),
        "train.device": None if arguments.num_gpus is None and arguments.gpu_ids is None else "gpu",
        "train.processes": "auto" if arguments.gpu_ids else arguments.num_gpus,
        "train.gpu_ids": arguments.gpu_ids,
        "train.exclude_smallest": arguments.exclude_smallest,
        "train.strategy": arguments.strategy,
        "train.mixed_precision": arguments.mixed_precision,
        "train.auto_tune": arguments.auto_tune,
    }
    return [nested(key, value) for key, value in values.items() if value is not None]


def _trainer_arguments(words: list[str]) -> Layer:
    """`--learning-rate 2e-5`, `--seed=1` or `--tf32`, as TrainingArguments."""
    settings: Layer = {}
    name = None
    for word in words:
        if word.startswith("--"):
            option, equals, value = word[2:].partition("=")
            if option.replace("-", "_") in settings:
                warn_of_repeat(f"--{option}")
            settings[option.replace("-", "_")] = parse_value(value) if equals else True
            name = None if equals else option.replace("-", "_")
        elif name:
            settings[name], name = parse_value(word), None
        else:
            raise UsageError(f"{word}: belongs to no option. The trainer's arguments look like --learning_rate 2e-5")
    return settings


def _start(flow: str, config: RunConfig, arguments: Namespace) -> None:
    restart = bool(arguments.restart)
    if arguments.dry_run:
        from regraft.preflight.dry_run import describe_run

        print(describe_run(config.preflight_request(restart, graft=flow == "pipeline")))
        return
    backend_of(config.job()).place()  # Settings that clash show before a server is started.
    outlive_the_terminal()
    run_flow(flow, config.job().root, arguments, config=config, restart=restart)
