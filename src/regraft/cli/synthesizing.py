"""synthesize: the stage alone."""

import json
import sys
from argparse import Namespace
from contextlib import redirect_stdout
from dataclasses import asdict
from pathlib import Path

from regraft.config import assignment, load_run_config
from regraft.errors import UsageError
from regraft.synthesize.run import synthesize as write


def synthesize(arguments: Namespace) -> None:
    path, layers = Path(arguments.config).expanduser(), list(map(assignment, arguments.assignments))
    # A config that wants nothing written gets the section's defaults.
    plan = load_run_config(path, layers).synthesis() or load_run_config(path, [*layers, {"synthesize": {}}]).synthesis()
    if plan is None:
        raise UsageError(f"{path}: asks for no text, question or replay. Raise synthesize.times.")
    with redirect_stdout(sys.stderr):  # Libraries print as they load, and the JSON must stand alone.
        report = write(plan, dry_run=bool(arguments.dry_run))
    print(json.dumps(asdict(report)) if arguments.json else "\n".join(report.lines()))
