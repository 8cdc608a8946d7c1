"""Finds llama.cpp's source folder and its programs."""

import os
import re
import shutil
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from regraft.core.errors import InputError, RegraftError, TransientError
from regraft.core.process.supervisor import describe_status

CONVERTER = "convert_hf_to_gguf.py"
LINES_KEPT = 200  # How much of a program's output is searched for the cause of a failure.


@dataclass(frozen=True)
class LlamaCpp:
    """Where llama.cpp is installed: the folder of its source, and the folder of its compiled programs.

    If `source_folder` is None, the environment variable LLAMA_CPP gives it. If `programs_folder` is None, the programs
    are looked for under the source folder, and then on PATH.
    """

    source_folder: str | None = None
    programs_folder: str | None = None

    @property
    def source(self) -> Path | None:
        named = self.source_folder or os.environ.get("LLAMA_CPP")
        path = Path(named).expanduser().absolute() if named else None
        return path.parent if path and path.name == CONVERTER else path

    def program(self, name: str) -> str:
        """Returns the path of one of llama.cpp's programs, such as llama-server. Raises if it is not found."""
        built = [str(self.source / folder) for folder in ("build/bin", ".")] if self.source else []
        folders = [self.programs_folder] if self.programs_folder else [*built, *os.get_exec_path()]
        if found := shutil.which(name, path=os.pathsep.join(folders)):
            return found
        raise InputError(
            f"{name}: is not in {self.programs_folder or 'PATH'}. Build llama.cpp, or install conda-forge's, and "
            "put its programs on PATH or give their folder as export.programs."
        )


_LONGEST_CAUSE = 400


def failure(subject: str, status: int, lines: Iterable[str], fix: str) -> RegraftError:
    """Returns the error for a llama.cpp program that failed, with the last line of output that mentions an error."""
    lines = list(lines)
    about_errors = [line for line in lines if re.search("error|fail|cannot", line, re.IGNORECASE)]
    last = (about_errors or lines or ["no output"])[-1]
    message = f"{subject} {describe_status(status) if status else 'wrote nothing'} ({last.strip()[:_LONGEST_CAUSE]})."
    is_disk_full = re.search("No space left|quota|iostream error|requested and .* written", "".join(lines[-5:]))
    if status == 128 + 9 or is_disk_full:
        return TransientError(f"{message} Free some memory or disk, and run the command again.")
    return InputError(f"{message} {fix}")
