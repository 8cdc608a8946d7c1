"""`regraft init`: writes a config that fits the user's documents, data or run."""

import io
import os
import re
import shlex
import sys
from argparse import Namespace
from contextlib import suppress
from functools import reduce
from importlib.resources import files
from pathlib import Path
from typing import Any, NamedTuple

from ruamel.yaml import YAML

from regraft.checkpoints.layouts.discovery import find_checkpoints
from regraft.cli.common.machines import machine_named
from regraft.cli.parser import given
from regraft.core import hub
from regraft.core.errors import InputError, UsageError
from regraft.core.settings import DATA_SUFFIXES, DOCUMENT_SUFFIXES, TEXT_SUFFIXES
from regraft.data.files import CONFIG_NAME, files_of
from regraft.data.settings import DataSource
from regraft.data.streams import kind_of
from regraft.run.entering import only_run_below

_DOCUMENTS_HEADING = """\
# Teaches a model these documents, and ends with it at OUTPUT_DIR/best. Start it with `regraft run FILE`.
# Every budget is a multiple of the documents' size. docs/documents.md says what each part is for.
"""


class _Starter(NamedTuple):
    """A config to start from, and what to tell the user about it."""

    text: str
    paths: dict[str, Path]  # The paths to write into the text, by their dotted config keys.
    advice: str  # `{}` stands for the path of the config.


def init(arguments: Namespace) -> None:
    named = Path(arguments.path or ".").expanduser()
    if (is_data := named.suffix.lower() in DATA_SUFFIXES and named.suffix.lower() != ".json") and not named.exists():
        raise InputError(f"{named}: no such file. Check the path.")
    is_data |= named.is_file() and named.suffix.lower() == ".json"
    usual = named / CONFIG_NAME if named.is_dir() else Path(CONFIG_NAME) if is_data else named
    path = Path(arguments.out).expanduser() if arguments.out else usual
    start = _starter_for(named, path.parent) if arguments.path and (is_data or named.is_dir()) else None
    start = start or _Starter(_template("starter"), {}, "Name your model and data in it, then: regraft run {}")
    if os.path.lexists(path):
        raise UsageError(f"{path}: already exists. Name another file with --out")
    if arguments.gpus and "data.train" not in start.paths:
        raise UsageError("--gpus fits a config to its data. Name documents or a data file: regraft init PATH --gpus …")
    values = {key: os.path.relpath(target, path.parent) for key, target in start.paths.items()}
    values |= {f"model.{role}": hub.anchored(name) for role, name in given(arguments, "base", "instruct").items()}
    text, summary = _filled_in(values, start.text), ""
    if "data.train" in start.paths:
        from regraft.cli.common.sizing import sized  # Imported late, because it imports torch.

        machine = machine_named(arguments.gpus)
        fitted = sized(YAML(typ="safe", pure=True).load(text), path.parent.absolute(), machine)
        text, summary = _filled_in(fitted.settings, text), f"{fitted.summary}\n"
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("xb") as file:
        file.write(text.encode(errors="backslashreplace"))
    print(f"wrote {path}. {summary}{start.advice.replace('{}', shlex.quote(str(path)))}")


def _starter_for(named: Path, home: Path) -> _Starter | None:
    """Returns the config that fits a data file or a folder.

    Returns None for a folder with no checkpoints and no data.
    """
    name = named.resolve().name.partition(".")[0] or "first"
    outside = named.resolve().parent if home.resolve().is_relative_to(named.resolve()) else home
    if named.is_dir() and (find_checkpoints(named) or only_run_below(named)):
        advice = f"Check the two models in it, then: regraft merge {shlex.quote(str(named))} --config {{}}"
        return _Starter(_template("starter_merge"), {"merge.out": outside / f"{name}-grafts"}, advice)
    with suppress(InputError):
        found = files_of(DataSource(path=str(named.absolute())))
        paths, advice = {"data.train": named, "output_dir": outside / "runs" / name}, "Next: regraft data {}"
        if any(kind_of(file) in (*TEXT_SUFFIXES, *DOCUMENT_SUFFIXES) for file in found):
            return _Starter(re.sub(r"\A(#.*\n)+", _DOCUMENTS_HEADING, _template("documents")), paths, advice)
        return _Starter(_template("starter"), paths, advice)
    return None


def _template(name: str) -> str:
    return (files("regraft") / f"{name}.yaml").read_text(encoding="utf-8")


def _filled_in(values: dict[str, Any], text: str) -> str:
    """Returns the YAML `text`, with its comments, and with `values` set by dotted key. None removes a key."""
    settings, closing = re.split(r"(?m)^(?=(?:#.*\n|\n)*\Z)", text, maxsplit=1)  # New keys go before the last comments.
    yaml, written = YAML(), io.StringIO()
    yaml.width = sys.maxsize  # No path is folded.
    document = yaml.load(settings)
    for key, value in values.items():
        *parents, name = key.split(".")
        section = reduce(lambda outer, inner: outer.setdefault(inner, {}), parents, document)
        if value is None:
            section.pop(name, None)
        else:
            section[name] = value
    yaml.dump(document, written)
    return written.getvalue() + closing
