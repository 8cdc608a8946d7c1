"""`regraft train`: only trains."""

import os
from argparse import Namespace

from regraft.cli.common.training import megatron_layers, run_config, start_flow
from regraft.cli.common.variables import variable
from regraft.cli.parser import warn_of_repeat
from regraft.core import hub
from regraft.core.config_files import parse_value
from regraft.core.errors import UsageError
from regraft.core.settings import is_data_file
from regraft.flows.config import Layer, nested


def train(arguments: Namespace) -> None:
    named_by_flag = arguments.config is not None
    arguments.config = arguments.config or variable("DAIMON_CONFIG")
    if not arguments.config and not (arguments.model or arguments.assignments):
        raise UsageError("name a config, or give --model, --data and --output")
    flags = _flag_layers(arguments)
    variables = megatron_layers(arguments, flags)
    if venv := variable("VENV_DIR"):
        variables.append(nested("train.venv", os.path.abspath(venv)))
    settings = run_config(arguments, variables, flags).train
    if not settings.script:
        flags.append(nested("train.args", _trainer_arguments(arguments.others)))
    else:
        flags.append(nested("train.script_args", [*settings.script_args, *arguments.others]))
        if named_by_flag and (theirs := variable("DAIMON_CONFIG")):
            variables.append(nested("train.script_config", os.path.abspath(theirs)))
    start_flow("train", run_config(arguments, variables, flags), arguments)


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
