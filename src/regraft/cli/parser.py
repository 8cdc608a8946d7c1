"""Declares every command's arguments.

An option that is not given stays None, so that a variable or a config can set it.
"""

import logging
import os
import sys
from argparse import Action, ArgumentParser, BooleanOptionalAction, Namespace, RawDescriptionHelpFormatter
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from regraft.cli.overview import COMMANDS, description, epilog
from regraft.graft.options import INPUTS, OPTIONS

MODEL_OPTIONS = tuple(INPUTS)
GRAFT_OPTIONS = tuple(OPTIONS)

log = logging.getLogger(__name__)


class _OneValue(Action):
    """Stores an option's last value, as argparse does by default, and warns if the option was given before."""

    was_given = False

    def __call__(self, parser: ArgumentParser, namespace: Namespace, value: Any, flag: str | None = None) -> None:
        if flag and self.was_given:
            warn_of_repeat(flag)
        self.was_given = True
        setattr(namespace, self.dest, value)


class _Version(Action):
    """Prints the version. argparse's own action needs the version up front, which would slow every command."""

    def __call__(self, parser: ArgumentParser, *_: Any, **__: Any) -> None:
        from importlib.metadata import version

        print(f"regraft {version('regraft')}")
        parser.exit()


def warn_of_repeat(flag: str) -> None:
    """Warns that a flag was given twice, and names the flag for adding a further residual if there is one."""
    further = {"--residual": "--plus-residual", "--instruct": "--plus-model"}.get(flag)
    advice = f". {further} adds another" if further else ""
    log.warning("%s is given more than once, and only the last one counts%s", flag, advice)


def parse(argv: Sequence[str] | None) -> Namespace:
    """Parses a command line. For `regraft train`, the options that regraft does not know are returned in `others`."""
    parser, commands = parsers()
    words = list(sys.argv[1:] if argv is None else argv)
    others = _take_trainers_arguments(words, commands["train"]) if words[:1] == ["train"] else []
    return parser.parse_args(words, Namespace(others=others))


def parsers() -> tuple[ArgumentParser, dict[str, ArgumentParser]]:
    """Builds the argparse parser of `regraft`. Returns it, and each subcommand's parser by the subcommand's name."""
    style: dict[str, Any] = {"allow_abbrev": False, "formatter_class": RawDescriptionHelpFormatter}
    parser = ArgumentParser(prog="regraft", description=description(), epilog=epilog(), **style)
    parser.add_argument("--version", action=_Version, nargs=0, help="show the version, and exit")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND", help="one of the above")

    def command(name: str) -> ArgumentParser:
        subparser = commands.add_parser(name, description=COMMANDS[name].summary, epilog=epilog(name), **style)
        subparser.register("action", None, _OneValue)
        return subparser

    init = command("init")
    init.add_argument(
        "path", metavar="PATH", nargs="?", help="documents, a data file, a trainer's run, or the config to write"
    )
    init.add_argument("--out", metavar="FILE", help="default: regraft.yaml, inside PATH if that is a folder")
    init.add_argument("--base", metavar="B", help="the model that is trained: a folder or a hub id")
    init.add_argument("--instruct", metavar="I", help="the base's instruct model: a folder or a hub id")
    init.add_argument("--gpus", metavar="1xRTX4090", help="the machine that will train, or cpu; default: this one")

    run = command("run")
    run.add_argument("config", metavar="CONFIG")
    _run_options(run)

    train = command("train")
    train.add_argument(
        "config", metavar="CONFIG", nargs="?", help="may be left out if --model, --data and --output are given"
    )
    _run_options(train)
    _train_flags(train)

    merge = command("merge")
    merge.add_argument("root", metavar="ROOT", nargs="?", help="the run's folder")
    merge.add_argument("--watch", action=BooleanOptionalAction, help="keep looking for new checkpoints")
    _switch(merge, "--redo-final", "also graft cleaned-up checkpoints again, if the inputs or settings changed")
    _release_option(merge)
    _verbose_option(merge)
    _merge_options(merge)

    _tune_options(command("tune"))
    _chat_options(command("chat"))

    graft = command("graft")
    graft.add_argument("checkpoints", metavar="CKPT", nargs="+", help="a folder or a hub id")
    graft.add_argument("--out", required=True, metavar="DIR", help="where the grafted model goes")
    _graft_options(graft)

    _ungraft_options(command("ungraft"))

    restore = command("restore")
    restore.add_argument("backup", metavar="BACKUP", help="the backup's address, as in the run's publish.backup")
    restore.add_argument("root", metavar="ROOT", help="an empty folder, or the run's own")
    restore.add_argument("--out", metavar="DIR", help="keep the grafts in this folder, as `merge --out` does")
    restore.add_argument(
        "--published", metavar="TO", help="the run's publish.to, if it has moved or regraft 0.1 wrote the backup"
    )

    extract = command("extract")
    extract.add_argument("--base", required=True, metavar="B", help="a folder or a hub id")
    extract.add_argument("--instruct", required=True, metavar="I", help="a folder or a hub id")
    extract.add_argument("--out", required=True, metavar="DIR", help="where the residual goes")
    extract.add_argument("--dtype", metavar="D", help="bf16, fp16 or fp32 (default fp32)")
    _declared_flag(extract, "allow_unrelated")
    _declared_flag(extract, "device")

    _export_options(command("export"))

    verify = command("verify")
    verify.add_argument(
        "folder", metavar="DIR", help="an output, an export, an undo record, or the URL of a published graft"
    )

    status = command("status")
    _switch(status, "--json", "print JSON")
    clean = command("clean")
    _switch(clean, "--dry-run", "only say what would be deleted, and why the rest stays")
    for subparser in (status, clean):
        subparser.add_argument("root", metavar="ROOT")
        _root_settings(subparser)

    preflight = command("preflight")
    preflight.add_argument("config", metavar="CONFIG")
    _switch(preflight, "--json", "print JSON")
    _run_options(preflight, dry_run=False)

    plan = command("plan")
    plan.add_argument("config", metavar="CONFIG")
    plan.add_argument("--gpus", required=True, metavar="8xH100", help="the number of GPUs and their model, or cpu")
    _switch(plan, "--json", "print JSON")
    _assignments(plan, "train.price_per_hour=24")

    data = command("data")
    data.add_argument("config", metavar="CONFIG")
    data.add_argument(
        "--show", type=int, nargs="?", const=3, default=0, metavar="N", help="show N samples, with their loss mask"
    )
    data.add_argument(
        "--passages", type=int, nargs="?", const=10, metavar="N", help="show N passages, with their titles and sources"
    )
    _switch(data, "--json", "print JSON")
    _switch(data, "--restart", "show the data of a new run, whatever the run's folder holds")
    _assignments(data, "data.deduplicate=true")

    synthesize = command("synthesize")
    synthesize.add_argument("config", metavar="CONFIG")
    _switch(synthesize, "--dry-run", "only say how many tokens would go to the generator")
    _switch(synthesize, "--json", "print JSON")
    _assignments(synthesize, "synthesize.times=50")

    _evaluate_options(command("evaluate"))
    report = command("report")
    report.add_argument("root", metavar="ROOT")

    up = command("up")
    up.add_argument("--port", type=int, choices=range(1, 65536), default=4200, metavar="N", help="default 4200")

    schedule = command("schedule")
    schedule.add_argument("root", metavar="ROOT", nargs="?")
    _switch(schedule, "--list", "show every schedule")
    _switch(schedule, "--remove", "remove the schedule of ROOT")
    schedule.add_argument("--cron", default="*/10 * * * *", help="a cron line, in UTC; default: every ten minutes")
    _merge_options(schedule)

    return parser, commands.choices


def _take_trainers_arguments(words: list[str], parser: ArgumentParser) -> list[str]:
    """Removes the options that regraft does not know from `words`, with their values, and returns them.

    Left in, argparse would take one of their values for CONFIG.
    """
    ours: list[str] = []
    others: list[str] = []
    is_theirs = False
    for index, word in enumerate(words):
        if word == "--":
            others += words[index + 1 :]
            break
        if word.startswith("--") or word == "-h":
            is_theirs = word.split("=")[0] not in parser._option_string_actions
        (others if is_theirs else ours).append(word)
    words[:] = ours
    return others


def _assignments(parser: ArgumentParser, example: str) -> None:
    summary = f"override a setting, such as {example}"
    parser.add_argument("--set", dest="assignments", action="append", default=[], metavar="KEY=VALUE", help=summary)


def _run_options(parser: ArgumentParser, *, dry_run: bool = True) -> None:
    _assignments(parser, "train.args.learning_rate=2e-5")
    _switch(parser, "--restart", "move the checkpoints that are there aside, and start from the base model")
    if dry_run:
        _switch(parser, "--dry-run", "print the plan, and start nothing")
        _verbose_option(parser)
    _release_option(parser)


def _verbose_option(parser: ArgumentParser) -> None:
    """Adds `--prefect-logs`. It is not called `--verbose`, because `regraft train` hands that flag to the trainer."""
    parser.add_argument("--prefect-logs", dest="verbose", action="store_true", help="also show Prefect's own lines")


def _release_option(parser: ArgumentParser) -> None:
    summary = "at the end, stop (the default) or delete the RunPod pod, unless that would lose something"
    parser.add_argument("--release", nargs="?", const="stop", choices=["stop", "delete"], help=summary)


def _train_flags(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("--model", metavar="DIR", help="the base model: a folder or a hub id")
    add("--data", metavar="FILE", help="the training data")
    add("--output", metavar="DIR", help="the run's folder")
    add("--num-gpus", type=int, metavar="N", help="train on this many GPUs")
    add("--gpu-ids", metavar="0,1,2", help="train on these GPUs")
    _switch(parser, "--exclude-smallest", "leave out GPUs with much less memory than the median")
    add("--strategy", choices=["auto", "single", "ddp", "zero2", "zero3"])
    add("--mixed-precision", choices=["bf16", "fp16", "no"], help="default: bf16 on GPUs")
    _switch(parser, "--auto-tune", "pick micro-batch, accumulation and checkpointing for the hardware")


def _ungraft_options(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("checkpoint", metavar="CKPT", help="the checkpoint's folder, or its graft's")
    add("--out", required=True, metavar="DIR", help="where the weights go")
    for role, name in (("residual", "DIR"), ("base", "B"), ("instruct", "I")):
        add(f"--{role}", metavar=name, help=f"where the graft's {role} is now, if it has moved")
    _plus_options(parser, "where a blend's further {} is now; give them in the order that the graft had")
    way = parser.add_mutually_exclusive_group()
    way.add_argument("--record", metavar="DIR", help="the undo record, if it is not beside the graft")
    way.add_argument("--approximate", action="store_true", help="use no record: only take the residual off again")


def _export_options(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", help="a folder, a hub id, or a ROOT, which stands for its best model")
    add("--to", choices=["gguf", "adapter"], default="gguf", help="adapter: a LoRA run's graft, for peft or vLLM")
    add("--out", required=True, metavar="PATH", help="a file such as model.gguf, or the adapter's folder")
    add("--quantize", metavar="TYPE", help="such as Q8_0 or Q4_K_M (default BF16)")
    add("--llama-cpp", metavar="DIR", help="llama.cpp's source folder; default: the variable LLAMA_CPP")
    add("--config", metavar="FILE", help="a config, for its `export` section")
    for name in ("base", "instruct", "scale", "domain_scale", "rope"):
        _declared_flag(parser, name, None)
    _assignments(parser, "export.programs=/opt/llama/bin")


def _evaluate_options(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("models", metavar="MODEL", nargs="+", help="a folder, a hub id, a GGUF file, or a server's URL[#MODEL]")
    _key_option(parser)
    _test_options(parser)
    add("--template-from", metavar="MODEL", help="use this model's chat template; default: the first MODEL with one")
    add("--device", help="default: a GPU that nothing uses, else the CPU")
    add("--config", metavar="FILE", help="a config, for its `evaluate` section and its validation data")
    _assignments(parser, "evaluate.max_new_tokens=128")
    _switch(parser, "--json", "print JSON, with sample replies")


def _key_option(parser: ArgumentParser) -> None:
    summary = "the variable that holds the server's key; OPENAI_API_KEY is otherwise sent only to OpenAI"
    parser.add_argument(
        "--key-variable", dest="key_variables", action="append", default=[], metavar="[HOST=]NAME", help=summary
    )


def _test_options(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("--domain", metavar="FILE", help="held-out domain text")
    add("--general", metavar="FILE", help="general text, in place of the built-in text")
    add("--questions", metavar="FILE", help="JSONL, CSV or .xlsx, with the fields question and answer")
    _switch(parser, "--quick", "score each model in a few seconds, with wide confidence intervals")


def _tune_options(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("root", metavar="ROOT")
    add("--trials", type=int, metavar="N", help="score at most this many blends (default 12)")
    add("--minutes", type=float, metavar="M", help="score as many blends as fit in this time")
    add(
        "--metric",
        metavar="NAME",
        help="the metric that picks the best blend (default questions, else knowledge, else domain_loss)",
    )
    _test_options(parser)
    _graft_options(parser)
    _root_settings(parser)
    _release_option(parser)
    _verbose_option(parser)


def _chat_options(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("models", metavar="MODEL", nargs="+", help="a folder, a hub id, a ROOT's best, a GGUF file, or URL[#MODEL]")
    _key_option(parser)
    add("-p", "--prompt", help="answer this one prompt, and end")
    add("--system", metavar="TEXT", help="a system prompt")
    add("--max-new-tokens", type=int, default=512, metavar="N", help="the longest reply (default 512)")
    add("--temperature", type=float, default=0.0, metavar="T", help="default 0: always the likeliest token")
    add("--template-from", metavar="MODEL", help="use this model's chat template; default: the first MODEL with one")
    documents = parser.add_mutually_exclusive_group()
    documents.add_argument(
        "--documents", metavar="FOLDER", help="answer from these documents; default: the passages that a run keeps"
    )
    documents.add_argument("--from-memory", action="store_true", help="show the model no passage, and decline nothing")
    _switch(parser, "--json", "print one line of JSON for each prompt")
    _switch(parser, "--think", "let the model think before it answers")
    _switch(parser, "--trust-remote-code", "run the model's own code")
    _switch(parser, "--average", "graft the mean of the checkpoints, as `regraft graft` does, not each by itself")
    _graft_options(parser, device_help="where the models run; default: a GPU that nothing uses, else the CPU")


def _root_settings(parser: ArgumentParser) -> None:
    parser.add_argument("--out", metavar="DIR", help="the grafts are in DIR/checkpoint-N, not in the trainer's folders")
    parser.add_argument("--config", metavar="FILE", help="settings that override those in ROOT/regraft-run.json")
    _assignments(parser, "retention.checkpoints.latest=3")


def _merge_options(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--cleanup", action=BooleanOptionalAction, help="delete what the retention policy allows deleting"
    )
    _graft_options(parser)
    _root_settings(parser)


def _switch(parser: ArgumentParser, flag: str, summary: str) -> None:
    parser.add_argument(flag, action="store_true", default=None, help=summary)


def scale(text: str) -> float | str:
    """Parses the value of `--scale`. argparse shows this function's name in its error for a wrong value."""
    return text if text == "auto" else float(text)


def _keep_rule(side: str, glob: str) -> dict[str, str]:
    return {"match": glob, "keep": side}


def _further_residual(kind: str, text: str) -> dict[str, Any]:
    """Parses NAME or NAME=SCALE. A folder that exists is taken whole, even if its name ends like a scale."""
    name, _, number = text.rpartition("=")
    with suppress(ValueError):
        if name and not os.path.exists(os.path.expanduser(text)):
            return {kind: name, "scale": float(number)}
    return {kind: text}


def _plus_options(parser: ArgumentParser, summary: str) -> None:
    for kind, name, what in (("model", "M[=S]", "model"), ("residual", "R[=S]", "stored residual")):
        parse_one, text = partial(_further_residual, kind), summary.format(what)
        parser.add_argument(f"--plus-{kind}", dest="plus", action="append", type=parse_one, metavar=name, help=text)


def _declared_flag(parser: ArgumentParser, name: str, help_text: str | None = None) -> None:
    """Adds the flag for one of the inputs or options that `regraft.graft.options` declares."""
    option, flag = INPUTS.get(name) or OPTIONS[name], "--" + name.replace("_", "-")
    help_text = help_text or (option.help[0].lower() + option.help[1:]).removesuffix(".")
    if isinstance(option.default, bool):
        _switch(parser, flag, help_text)
        return
    if option.default is not None:
        help_text += f" (default {option.default})"
    parse_value = scale if name == "scale" else float if isinstance(option.default, float) else str
    parser.add_argument(flag, type=parse_value, choices=option.choices or None, metavar=option.metavar, help=help_text)


def _graft_options(parser: ArgumentParser, device_help: str | None = None) -> None:
    for name in (*INPUTS, *OPTIONS):
        if name == "plus":
            _plus_options(parser, "also add what a further {} changes in the base, at scale S (default 1); repeatable")
        elif name == "rules":
            _keep_options(parser)
        else:
            _declared_flag(parser, name, device_help if name == "device" else None)


def _keep_options(parser: ArgumentParser) -> None:
    for side, whose in (("checkpoint", "the checkpoint's"), ("instruct", "the instruct model's")):
        parser.add_argument(
            f"--keep-{side}",
            dest="rules",
            action="extend",
            nargs="+",
            type=partial(_keep_rule, side),
            metavar="GLOB",
            help=f"keep {whose} values in the tensors whose whole name fits",
        )


def given(arguments: Namespace, *names: str) -> dict[str, Any]:
    """Returns those of the named arguments that the user gave, by name."""
    return {name: value for name in names if (value := getattr(arguments, name, None)) is not None}
