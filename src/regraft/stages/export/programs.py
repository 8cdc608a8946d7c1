"""Runs llama.cpp's converter and its quantiser."""

import re
import sys
import tempfile
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from regraft.checkpoints.layouts.model_files import CONFIG
from regraft.core.errors import InputError, UsageError
from regraft.core.formatting import few
from regraft.core.process.supervisor import Command, started
from regraft.core.storage import json_bytes, read_small_file
from regraft.graft.public import public_config
from regraft.graft.vocabulary import Tokenizer
from regraft.inference.llama_cpp import CONVERTER, LINES_KEPT, failure
from regraft.stages.export.settings import ExportSettings

_SETTINGS = "tokenizer_config.json"


@dataclass(frozen=True)
class Converter:
    """Turns a model's folder into GGUF files."""

    settings: ExportSettings

    @property
    def script(self) -> Path:
        fix = "Clone llama.cpp, and give its folder as --llama-cpp, export.llama_cpp or the variable LLAMA_CPP."
        if (source := self.settings.installation.source) is None:
            raise UsageError(f"GGUF is written by llama.cpp's {CONVERTER}, which no package holds. {fix}")
        if not (source / CONVERTER).is_file():
            raise InputError(f"{source}: holds no {CONVERTER}. {fix}")
        return source / CONVERTER

    def check(self, *, serves: bool) -> None:
        """Raises unless llama.cpp's programs are installed, and llama-quantize knows every type that is asked for."""
        _ = self.script, serves and self.settings.installation.program("llama-server")
        if self.settings.quantised:
            quantiser = self.settings.installation.program("llama-quantize")
            status, lines = _run([quantiser, "--help"])  # Its status is 1 even so.
            if not (known := re.findall(r"\d+ +or +(\w+)", "\n".join(lines))):
                raise failure(quantiser, status, lines, "Is this program llama.cpp's llama-quantize?")
            if unknown := [kind for kind in self.settings.quantised if kind not in known]:
                raise UsageError(f"{quantiser}: has no type {few(unknown)}. It has {', '.join(known)}.")

    def check_model(self, folder: Path) -> None:
        """Raises unless llama.cpp's GGUF converter can handle the model in `folder`.

        It converts only the vocabulary, which tests the converter's imports, the architecture and the tokenizer without
        reading weights.
        """
        with tempfile.TemporaryDirectory() as work:
            self.convert(folder, Path(work, "vocabulary.gguf"), "auto", ["--vocab-only"])

    def convert(self, folder: Path, out: Path, kind: str, options: Sequence[str] = ()) -> None:
        with tempfile.TemporaryDirectory() as work:
            view = _as_converters_read_it(folder, Path(work, "model"))
            argv = [self.settings.python or sys.executable, str(self.script), str(view), f"--outfile={out}"]
            status, lines = _run([*argv, f"--outtype={kind.lower()}", *options])
        if status or not out.is_file():
            lacks_a_package = status == 127 or any(re.match("(ModuleNotFound|Import)Error", line) for line in lines)
            fix = "A newer llama.cpp may know this model."
            if lacks_a_package:
                fix = "Install the converter's requirements, or name an interpreter that has them as export.python."
            raise failure(f"{folder}: {CONVERTER}", status, lines, fix)

    def quantise(self, whole: Path, out: Path, kind: str) -> None:
        status, lines = _run([self.settings.installation.program("llama-quantize"), str(whole), str(out), kind])
        if status or not out.is_file():
            raise failure(f"{kind}: llama-quantize", status, lines, "Choose another type, or a newer llama.cpp.")


def _as_converters_read_it(folder: Path, view: Path) -> Path:
    """Makes a folder of links to a model's files, which every version of llama.cpp's GGUF converter reads rightly.

    Older versions look for the chat template only in the tokenizer's settings, and go on without it in silence. They
    also copy a short `_name_or_path` into the file's metadata, so they get the config as it is published.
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
