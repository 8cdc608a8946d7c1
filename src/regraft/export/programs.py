"""Finds llama.cpp's programs, and runs the converter and the quantiser."""

import os
import re
import shutil
import sys
import tempfile
from collections import deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from regraft.errors import InputError, RegraftError, TransientError, UsageError
from regraft.export.settings import ExportSettings
from regraft.formatting import few
from regraft.graft.public import public_config
from regraft.graft.vocabulary import Tokenizer
from regraft.layouts.model_files import CONFIG
from regraft.process.supervisor import Command, describe_status, started
from regraft.storage import json_bytes, read_small_file

CONVERTER = "convert_hf_to_gguf.py"
LINES_KEPT = 200
_SETTINGS = "tokenizer_config.json"
_LONGEST_CAUSE = 400


@dataclass(frozen=True)
class LlamaCpp:
    settings: ExportSettings

    @property
    def _source(self) -> Path | None:
        named = self.settings.llama_cpp or os.environ.get("LLAMA_CPP")
        path = Path(named).expanduser().absolute() if named else None
        return path.parent if path and path.name == CONVERTER else path

    @property
    def converter(self) -> Path:
        fix = "Clone llama.cpp, and give its folder as --llama-cpp, export.llama_cpp or the variable LLAMA_CPP."
        if self._source is None:
            raise UsageError(f"GGUF is written by llama.cpp's {CONVERTER}, which no package holds. {fix}")
        if not (self._source / CONVERTER).is_file():
            raise InputError(f"{self._source}: holds no {CONVERTER}. {fix}")
        return self._source / CONVERTER

    def program(self, name: str) -> str:
        built = [str(self._source / each) for each in ("build/bin", ".")] if self._source else []
        folders = [self.settings.programs] if self.settings.programs else [*built, *os.get_exec_path()]
        if found := shutil.which(name, path=os.pathsep.join(folders)):
            return found
        raise InputError(
            f"{name}: is not in {self.settings.programs or 'PATH'}. Build llama.cpp, or install conda-forge's, and "
            "put its programs on PATH or give their folder as export.programs."
        )

    def check(self, *, serves: bool) -> None:
        """That all is there, and knows the types."""
        _ = self.converter, serves and self.program("llama-server")
        if self.settings.quantised:
            quantiser = self.program("llama-quantize")
            status, lines = _run([quantiser, "--help"])  # Its status is 1 even so.
            if not (known := re.findall(r"\d+ +or +(\w+)", "\n".join(lines))):
                raise failure(quantiser, status, lines, "Is it llama.cpp's?")
            if unknown := [each for each in self.settings.quantised if each not in known]:
                raise UsageError(f"{quantiser}: has no type {few(unknown)}. It has {', '.join(known)}.")

    def check_model(self, folder: Path) -> None:
        """The converter's trial without weights meets its imports, the architecture and the tokenizer."""
        with tempfile.TemporaryDirectory() as work:
            self.convert(folder, Path(work, "vocabulary.gguf"), "auto", ["--vocab-only"])

    def convert(self, folder: Path, out: Path, kind: str, options: Sequence[str] = ()) -> None:
        with tempfile.TemporaryDirectory() as work:
            view = _as_converters_read_it(folder, Path(work, "model"))
            argv = [self.settings.python or sys.executable, str(self.converter), str(view), f"--outfile={out}"]
            status, lines = _run([*argv, f"--outtype={kind.lower()}", *options])
        if status or not out.is_file():
            lacks_a_package = status == 127 or any(re.match("(ModuleNotFound|Import)Error", each) for each in lines)
            fix = "A newer llama.cpp may know this model."
            if lacks_a_package:
                fix = "Install its requirements, or name an interpreter that has them as export.python."
            raise failure(f"{folder}: {CONVERTER}", status, lines, fix)

    def quantise(self, whole: Path, out: Path, kind: str) -> None:
        status, lines = _run([self.program("llama-quantize"), str(whole), str(out), kind])
        if status or not out.is_file():
            raise failure(f"{kind}: llama-quantize", status, lines, "Choose another type, or a newer llama.cpp.")


def _as_converters_read_it(folder: Path, view: Path) -> Path:
    """Older ones look for the chat template only in the tokenizer's settings, and go on without it in silence.

    They also copy a short `_name_or_path` into the file's metadata, so they get the config as it is published.
    """
    view.mkdir()
    if (config := folder / CONFIG).is_file():
        (view / CONFIG).write_bytes(public_config(str(config), read_small_file(config)))
    tokenizer = Tokenizer(folder)
    if template := tokenizer.template_files.get("chat_template.jinja"):
        (view / _SETTINGS).write_bytes(json_bytes(tokenizer.settings | {"chat_template": template.decode()}))
    for path in folder.iterdir():
        if not (view / path.name).exists():
            (view / path.name).symlink_to(path.absolute())
    return view


def _run(argv: Sequence[str]) -> tuple[int, list[str]]:
    with started(Command(argv)) as child:
        lines = deque((line for tick in child.ticks() for line in tick), LINES_KEPT)
        return child.status or 0, list(lines)


def failure(subject: str, status: int, lines: Iterable[str], fix: str) -> RegraftError:
    """Quotes the last line that speaks of an error."""
    lines = list(lines)
    last = ([each for each in lines if re.search("error|fail|cannot", each, re.IGNORECASE)] or lines or ["no output"])[
        -1
    ]
    message = f"{subject} {describe_status(status) if status else 'wrote nothing'} ({last.strip()[:_LONGEST_CAUSE]})."
    if status == 128 + 9 or re.search(
        "No space left|quota|iostream error|requested and .* written", "".join(lines[-5:])
    ):
        return TransientError(f"{message} Free some memory or disk, and run the command again.")
    return InputError(f"{message} {fix}")
