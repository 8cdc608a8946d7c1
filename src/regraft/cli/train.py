"""`regraft train`: trains, and grafts nothing."""

from argparse import Namespace

from regraft.cli.common.training import megatron_layers, run_config, start_flow
from regraft.cli.common.variables import config_variable, script_config_variable, train_flags, venv_variable
from regraft.cli.parser import warn_of_repeat
from regraft.core.config_files import parse_value
from regraft.core.errors import UsageError
from regraft.flows.config import Layer, nested


def train(arguments: Namespace) -> None:
    is_config_on_command_line = arguments.config is not None
    arguments.config = arguments.config or config_variable()
    if not arguments.config and not (arguments.model or arguments.assignments):
        raise UsageError("name a config, or give --model, --data and --output")
    flags = train_flags(arguments)
    variables = [*megatron_layers(arguments, flags), *venv_variable()]
    settings = run_config(arguments, variables, flags).train
    if not settings.script:
        flags.append(nested("train.args", _trainer_arguments(arguments.others)))
    else:
        flags.append(nested("train.script_args", [*settings.script_args, *arguments.others]))
        if is_config_on_command_line:
            variables += script_config_variable()
    start_flow("train", run_config(arguments, variables, flags), arguments)


def _trainer_arguments(words: list[str]) -> Layer:
    """Returns words such as `--learning-rate 2e-5`, `--seed=1` or `--tf32` as settings for TrainingArguments."""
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
            raise UsageError(
                f"{word}: belongs to no option. "
                "Give each argument for the trainer as an option with one value, such as --learning_rate 2e-5"
            )
    return settings
