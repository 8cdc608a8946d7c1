"""What the environment that trains has, which need not be ours."""

import json
import re
import shutil
import subprocess
import sys
from contextlib import suppress
from functools import cache
from pathlib import Path

_PACKAGES = "regraft torch transformers accelerate deepspeed datasets tokenizers megatron-core transformer-engine"
_ASK = """
import importlib.metadata as metadata, json, platform, sys
found = {name: each.version for name in sys.argv[1:] for each in [*metadata.distributions(name=name)][:1]}
print(json.dumps({"python": platform.python_version(), **found}))
"""
_PINS_EXACTLY_FROM = (2, 13)


def tool(venv: str | None, name: str) -> str:
    """One of its programs."""
    if venv:
        return str(Path(venv, "bin", name))
    return sys.executable if name == "python" else str(Path(sys.executable).with_name(name))


@cache
def versions(venv: str | None) -> dict[str, str]:
    """Empty if its interpreter does not run, as in a dry run on another machine."""
    with suppress(OSError, subprocess.CalledProcessError, ValueError, IndexError):
        said = subprocess.run(
            [tool(venv, "python"), "-P", "-c", _ASK, *_PACKAGES.split()], capture_output=True, check=True
        )
        return dict(json.loads(said.stdout.splitlines()[-1]))
    return {}


def release_of(version: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"[0-9]+", version)[:2]))


def pins_exactly(venv: str | None) -> bool:
    """An older torch rounds each pinned buffer up to a power of two, and refuses the setting that stops that."""
    return "torch" not in (found := versions(venv)) or release_of(found["torch"]) >= _PINS_EXACTLY_FROM


def has_compiler() -> bool:
    """DeepSpeed builds its AdamW for the host when training starts."""
    return any(map(shutil.which, ("c++", "g++")))
