"""synthesize: the stage alone."""

import json
import sys
from argparse import Namespace
from contextlib import ExitStack, redirect_stdout
from dataclasses import asdict
from pathlib import Path

from regraft.cli.secrets import secrets_from_blocks
from regraft.config import RunConfig, assignment, load_run_config
from regraft.errors import UsageError
from regraft.launch.fingerprint import run_fingerprint
from regraft.publish.backup import back_up_texts
from regraft.publish.owner import Sender
from regraft.publish.restoring import restore
from regraft.rundir.entering import keep_apart
from regraft.synthesize.entry import write_texts
from regraft.synthesize.run import synthesize as write


def synthesize(arguments: Namespace) -> None:
    path, layers = Path(arguments.config).expanduser(), list(map(assignment, arguments.assignments))
    # A config that wants nothing written gets the section's defaults.
    config = load_run_config(path, layers)
    config = config if config.synthesis() else load_run_config(path, [*layers, {"synthesize": {}}])
    if (plan := config.synthesis()) is None:
        raise UsageError(f"{path}: asks for no text, question or replay. Raise synthesize.times.")
    # Libraries print as they load, and the JSON must stand alone.
    with redirect_stdout(sys.stderr), ExitStack() as stack:
        sender = Sender(plan.root, config.publish)
        if config.publish.backup:
            stack.enter_context(secrets_from_blocks(config.publish.secrets))
            sender = _with_texts_restored(config, plan.root)
        report = write(plan, dry_run=True) if arguments.dry_run else write_texts(plan, sender)
        if config.publish.backup and not arguments.dry_run:
            back_up_texts(sender)  # No later stage would try again, so a failure ends the command.
    print(json.dumps(asdict(report)) if arguments.json else "\n".join(report.lines()))


def _with_texts_restored(config: RunConfig, root: Path) -> Sender:
    """Fetches what the backup holds of the texts, so that no request is paid for twice."""
    if config.merge.out:
        keep_apart(Path(config.merge.out), root)
    settings = config.publish.model_copy(update={"to": None})
    sender = Sender(Path(config.merge.out or root), settings, run_fingerprint(config.job()))
    sender.check(str(settings.backup))
    restore(sender, only_texts=True)
    return sender
