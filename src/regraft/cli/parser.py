"""Every command's arguments. An option that is not given stays None, so that a variable or a config can set it."""

from argparse import ArgumentParser, Namespace
from collections.abc import Sequence
from typing import Any

_DESCRIPTION = "Keep training a base model, and graft the instruction residual onto every checkpoint."
_EPILOG = "Exit status: 0 done, 1 something failed, 2 wrong usage or config, 3 unfinished."


def parse(argv: Sequence[str] | None) -> Namespace:
    parser = ArgumentParser(prog="regraft", description=_DESCRIPTION, epilog=_EPILOG, allow_abbrev=False)
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, handler: str, summary: str) -> ArgumentParser:
        subparser = commands.add_parser(name, help=summary, description=summary, epilog=_EPILOG, allow_abbrev=False)
        subparser.set_defaults(handler=handler)
        return subparser

    graft = command("graft", "engine:graft", "graft one checkpoint, without Prefect")
    graft.add_argument("checkpoint", metavar="CKPT", help="a folder or a hub id")
    graft.add_argument("--out", required=True, metavar="DIR", help="where the grafted model goes")
    _graft_options(graft)

    extract = command("extract", "engine:extract", "store a residual, with the instruct model's chat settings")
    extract.add_argument("--base", required=True, metavar="B", help="a folder or a hub id")
    extract.add_argument("--instruct", required=True, metavar="I", help="a folder or a hub id")
    extract.add_argument("--out", required=True, metavar="DIR", help="where the residual goes")
    extract.add_argument("--dtype", metavar="D", help="bf16, fp16 or fp32 (default fp32)")
    _shared_engine_options(extract)

    verify = command("verify", "engine:verify", "read an output back from the disk, and compare it with its manifest")
    verify.add_argument("folder", metavar="DIR")

    return parser.parse_args(argv)


def _switch(parser: ArgumentParser, flag: str, summary: str) -> None:
    parser.add_argument(flag, action="store_true", default=None, help=summary)


def _graft_options(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("--residual", metavar="DIR", help="a stored residual: a folder or a hub id")
    add("--base", metavar="B", help="the base model; beside --residual it only lends its config")
    add("--instruct", metavar="I", help="the instruct model; beside --residual it only lends its chat settings")
    add("--save-dtype", metavar="D", help="bf16 (default), fp16 or fp32")
    add("--scale", type=float, metavar="S", help="how much of the residual to add (default 1)")
    for side, whose in (("checkpoint", "the checkpoint's"), ("instruct", "the instruct model's")):
        add(
            f"--keep-{side}",
            dest="rules",
            action="extend",
            nargs="+",
            type=lambda glob, side=side: {"match": glob, "keep": side},
            metavar="GLOB",
            help=f"keep {whose} values in the tensors whose whole name fits",
        )
    _switch(parser, "--allow-partial", "graft even if weight matrices get no residual, or the residual has more")
    add("--rope", choices=["checkpoint", "instruct"], help="whose position settings to write (default checkpoint)")
    add("--special-token-rows", choices=["graft", "instruct"], help="graft these rows (default), or take I's")
    _shared_engine_options(parser)


def _shared_engine_options(parser: ArgumentParser) -> None:
    _switch(parser, "--allow-unrelated", "go on even if the inputs' values say that they do not belong together")
    parser.add_argument("--device", help="compute with torch on this device (cpu, cuda:0), not with the fused kernel")


def given(arguments: Namespace, *names: str) -> dict[str, Any]:
    return {name: value for name in names if (value := getattr(arguments, name, None)) is not None}


MODEL_OPTIONS = ("residual", "base", "instruct")
GRAFT_OPTIONS = (
    *("scale", "save_dtype", "rules", "allow_partial", "allow_unrelated"),
    *("rope", "special_token_rows", "device"),
)
