"""Every command's arguments. An option that is not given stays None, so that a variable or a config can set it."""

import logging
import os
import sys
from argparse import Action, ArgumentParser, BooleanOptionalAction, Namespace, RawDescriptionHelpFormatter
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from regraft.cli.overview import COMMANDS, description, epilog

_KERNELS_DEVICE = "compute with torch on this device (cpu, cuda:0), not with the fused kernel"

log = logging.getLogger(__name__)


class _OneValue(Action):
    """What argparse does by default, but not in silence."""

    was_given = False

    def __call__(self, parser: ArgumentParser, namespace: Namespace, value: Any, flag: str | None = None) -> None:
        if flag and self.was_given:
            warn_of_repeat(flag)
        self.was_given = True
        setattr(namespace, self.dest, value)


class _Version(Action):
    """argparse's own would look it up for every command."""

    def __call__(self, parser: ArgumentParser, *_: Any, **__: Any) -> None:
        from importlib.metadata import version

        print(f"regraft {version('regraft')}")
        parser.exit()


def warn_of_repeat(flag: str) -> None:
    further = {"--residual": "--plus-residual", "--instruct": "--plus-model"}.get(flag)
    advice = f". {further} adds another" if further else ""
    log.warning("%s is given more than once, and only the last one counts%s", flag, advice)


def parse(argv: Sequence[str] | None) -> Namespace:
    parser, commands = parsers()
    words = list(sys.argv[1:] if argv is None else argv)
    others = _take_trainers_arguments(words, commands["train"]) if words[:1] == ["train"] else []
    return parser.parse_args(words, Namespace(others=others))


def parsers() -> tuple[ArgumentParser, dict[str, ArgumentParser]]:
    """The program's, and each command's."""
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
    init.add_argument("--instruct", metavar="I", help="its chat sibling")

    run = command("run")
    run.add_argument("config", metavar="CONFIG")
    _run_options(run)

    train = command("train")
    train.add_argument("config", metavar="CONFIG", nargs="?", help="default: the variable DAIMON_CONFIG")
    _run_options(train)
    _train_flags(train)

    merge = command("merge")
    merge.add_argument("root", metavar="ROOT", nargs="?", help="default: the variable ROOT")
    merge.add_argument("--watch", action=BooleanOptionalAction, help="keep looking for new checkpoints")
    _switch(merge, "--redo-final", "also graft again what is cleaned up, if today's inputs or settings differ")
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
    restore.add_argument("backup", metavar="BACKUP", help="what the run had as publish.backup")
    restore.add_argument("root", metavar="ROOT", help="an empty folder, or the run's own")
    restore.add_argument("--out", metavar="DIR", help="keep the grafts in this folder, as `merge --out` does")
    restore.add_argument(
        "--published", metavar="TO", help="the run's publish.to, if it has moved or the backup is of 0.1"
    )

    extract = command("extract")
    extract.add_argument("--base", required=True, metavar="B", help="a folder or a hub id")
    extract.add_argument("--instruct", required=True, metavar="I", help="a folder or a hub id")
    extract.add_argument("--out", required=True, metavar="DIR", help="where the residual goes")
    extract.add_argument("--dtype", metavar="D", help="bf16, fp16 or fp32 (default fp32)")
    _shared_engine_options(extract)

    _export_options(command("export"))

    verify = command("verify")
    verify.add_argument(
        "folder", metavar="DIR", help="an output, an export, an undo record, or the URL of a published graft"
    )

    status = command("status")
    _switch(status, "--json", "print JSON")
    clean = command("clean")
    _switch(clean, "--dry-run", "only say what would go, and why the rest stays")
    for subparser in (status, clean):
        subparser.add_argument("root", metavar="ROOT")
        _root_settings(subparser)

    preflight = command("preflight")
    preflight.add_argument("config", metavar="CONFIG")
    _switch(preflight, "--json", "print JSON")
    _run_options(preflight, dry_run=False)

    plan = command("plan")
    plan.add_argument("config", metavar="CONFIG")
    plan.add_argument("--gpus", required=True, metavar="8xH100", help="how many, and which")
    _switch(plan, "--json", "print JSON")
    _assignments(plan, "train.price_per_hour=24")

    data = command("data")
    data.add_argument("config", metavar="CONFIG")
    data.add_argument(
        "--show", type=int, nargs="?", const=3, default=0, metavar="N", help="samples, with their loss mask"
    )
    _switch(data, "--json", "print JSON")
    _switch(data, "--restart", "as for a new run, whatever its folder holds")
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
    schedule.add_argument("--cron", default="*/10 * * * *", help="default: every ten minutes")
    _merge_options(schedule)

    return parser, commands.choices


def _take_trainers_arguments(words: list[str], parser: ArgumentParser) -> list[str]:
    """Removes the options that are not ours, with their values: argparse would take a value for CONFIG."""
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
    """Not `--verbose`, which `regraft train` hands to the trainer."""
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
        add(f"--{role}", metavar=name, help=f"where the graft's {role} is now; default: where it was")
    _plus_options(parser, "where a blend's further {} is now; in the order of the graft's")
    way = parser.add_mutually_exclusive_group()
    way.add_argument("--record", metavar="DIR", help="the undo record, if it is not beside the graft")
    way.add_argument("--approximate", action="store_true", help="use no record: only take the residual off again")


def _export_options(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", help="a folder, a hub id, or a ROOT, which stands for its best model")
    add("--to", choices=["gguf"], default="gguf", help="the format")
    add("--out", required=True, metavar="FILE", help="such as model.gguf")
    add("--quantize", metavar="TYPE", help="such as Q8_0 or Q4_K_M (default BF16)")
    add("--llama-cpp", metavar="DIR", help="llama.cpp's source folder; default: the variable LLAMA_CPP")
    add("--config", metavar="FILE", help="a config, for its `export` section")
    _assignments(parser, "export.programs=/opt/llama/bin")


def _evaluate_options(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("models", metavar="MODEL", nargs="+", help="a folder, a hub id, a GGUF file, or a server's URL[#MODEL]")
    _key_option(parser)
    _test_options(parser)
    add("--template-from", metavar="MODEL", help="supplies its chat template; default: the first MODEL that has one")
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
    add("--general", metavar="FILE", help="general text, in place of the built-in")
    add("--questions", metavar="FILE", help="JSONL, with a question and its answer on each line")
    _switch(parser, "--quick", "a few seconds a model, with wide intervals")


def _tune_options(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("root", metavar="ROOT")
    add("--trials", type=int, metavar="N", help="score at most this many blends (default 12)")
    add("--minutes", type=float, metavar="M", help="or as many as fit in this time")
    add(
        "--metric",
        metavar="NAME",
        help="what the winner is best at (default questions, else knowledge, else domain_loss)",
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
    add("--template-from", metavar="MODEL", help="supplies its chat template; default: the first MODEL that has one")
    _switch(parser, "--trust-remote-code", "run the model's own code")
    _switch(parser, "--average", "graft the mean of the checkpoints, as `regraft graft` does, not each by itself")
    _graft_options(parser, device="where the models run; default: a GPU that nothing uses, else the CPU")


def _root_settings(parser: ArgumentParser) -> None:
    parser.add_argument("--out", metavar="DIR", help="the grafts are in DIR/checkpoint-N, not in the trainer's folders")
    parser.add_argument("--config", metavar="FILE", help="settings, over those in ROOT/regraft-run.json")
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
    return text if text == "auto" else float(text)


def _keep_rule(side: str, glob: str) -> dict[str, str]:
    return {"match": glob, "keep": side}


def _further_residual(kind: str, text: str) -> dict[str, Any]:
    """NAME or NAME=SCALE. A folder's own name may end like a scale."""
    name, _, number = text.rpartition("=")
    with suppress(ValueError):
        if name and not os.path.exists(os.path.expanduser(text)):
            return {kind: name, "scale": float(number)}
    return {kind: text}


def _plus_options(parser: ArgumentParser, summary: str) -> None:
    for kind, name, what in (("model", "M[=S]", "model"), ("residual", "R[=S]", "stored residual")):
        parse_one, text = partial(_further_residual, kind), summary.format(what)
        parser.add_argument(f"--plus-{kind}", dest="plus", action="append", type=parse_one, metavar=name, help=text)


def _graft_options(parser: ArgumentParser, device: str = _KERNELS_DEVICE) -> None:
    add = parser.add_argument
    add("--residual", metavar="DIR", help="a stored residual: a folder or a hub id")
    add("--base", metavar="B", help="the base model; beside --residual, only a blend reads its weights")
    add("--instruct", metavar="I", help="the instruct model; beside --residual it only supplies its chat settings")
    add("--save-dtype", metavar="D", help="bf16 (default), fp16 or fp32")
    add("--scale", type=scale, metavar="S", help="how much of the residual to add (default 1); for a merge, also auto")
    add("--domain-scale", type=float, metavar="D", help="how much of what training changed to keep (default 1)")
    _plus_options(parser, "also add what a further {} changes in the base, at scale S (default 1); may be repeated")
    for side, whose in (("checkpoint", "the checkpoint's"), ("instruct", "the instruct model's")):
        add(
            f"--keep-{side}",
            dest="rules",
            action="extend",
            nargs="+",
            type=partial(_keep_rule, side),
            metavar="GLOB",
            help=f"keep {whose} values in the tensors whose whole name fits",
        )
    _switch(parser, "--allow-partial", "graft even if weight matrices get no residual, or the residual has more")
    add("--rope", choices=["checkpoint", "instruct"], help="whose position settings to write (default checkpoint)")
    add("--special-token-rows", choices=["graft", "instruct"], help="graft these rows (default), or take I's")
    _shared_engine_options(parser, device)


def _shared_engine_options(parser: ArgumentParser, device: str = _KERNELS_DEVICE) -> None:
    _switch(parser, "--allow-unrelated", "go on even if the inputs' values say that they do not belong together")
    parser.add_argument("--device", help=device)


def given(arguments: Namespace, *names: str) -> dict[str, Any]:
    return {name: value for name in names if (value := getattr(arguments, name, None)) is not None}


MODEL_OPTIONS = ("residual", "base", "instruct")
GRAFT_OPTIONS = (
    *("scale", "domain_scale", "plus", "save_dtype", "rules", "allow_partial", "allow_unrelated"),
    *("rope", "special_token_rows", "device"),
)
