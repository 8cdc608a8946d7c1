"""Finds out what is installed in the environment that trains, which need not be regraft's own."""

import json
import re
import shutil
import subprocess
import sys
from contextlib import suppress
from functools import cache
from pathlib import Path

_PACKAGES = (
    "regraft torch transformers accelerate deepspeed datasets tokenizers peft bitsandbytes liger-kernel megatron-core "
    "transformer-engine"
)
_ASK = """
import importlib.metadata as metadata, json, platform, sys
found = {name: first.version for name in sys.argv[1:] for first in [*metadata.distributions(name=name)][:1]}
print(json.dumps({"python": platform.python_version(), **found}))
"""
_PINS_EXACTLY_FROM = (2, 13)


def tool(venv: str | None, name: str) -> str:
    """Returns the path of a program in the environment `venv`, or in regraft's own if `venv` is None."""
    if venv:
        return str(Path(venv, "bin", name))
    return sys.executable if name == "python" else str(Path(sys.executable).with_name(name))


@cache
def versions(venv: str | None) -> dict[str, str]:
    """Returns the versions of Python and the training packages in an environment.

    The result is empty if its interpreter does not run, as in a dry run on another machine.
    """
    with suppress(OSError, subprocess.CalledProcessError, ValueError, IndexError):
        said = subprocess.run(
            [tool(venv, "python"), "-P", "-c", _ASK, *_PACKAGES.split()], capture_output=True, check=True
        )
        return dict(json.loads(said.stdout.splitlines()[-1]))
    return {}


def release_of(version: str) -> tuple[int, ...]:
    """Returns a version's major and minor number."""
    return tuple(map(int, re.findall(r"[0-9]+", version)[:2]))


def pins_exactly(venv: str | None) -> bool:
    """True if the trainer's torch can allocate pinned host memory at the exact size asked for, as from version 2.13.

    An older torch rounds each pinned buffer up to a power of two, and refuses the setting that prevents that.
    """
    return "torch" not in (found := versions(venv)) or release_of(found["torch"]) >= _PINS_EXACTLY_FROM


def has_compiler() -> bool:
    """True if there is a C++ compiler, with which DeepSpeed builds its AdamW for the host when training starts."""
    return any(map(shutil.which, ("c++", "g++")))
