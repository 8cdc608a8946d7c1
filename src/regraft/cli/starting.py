"""init."""

import shlex
from argparse import Namespace
from importlib.resources import files
from pathlib import Path

from regraft.errors import UsageError


def init(arguments: Namespace) -> None:
    path = Path(arguments.config).expanduser()
    if path.is_dir():
        path /= "regraft.yaml"
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        with path.open("xb") as file:
            file.write((files("regraft") / "starter.yaml").read_bytes())
    except FileExistsError:
        raise UsageError(f"{path}: is there already. Name another file: regraft init FILE") from None
    print(f"wrote {path}. Name your model and data in it, then: regraft run {shlex.quote(str(path))}")
