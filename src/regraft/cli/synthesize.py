"""`regraft synthesize`: writes a run's generated texts, and trains nothing."""

import json
import sys
from argparse import Namespace
from contextlib import ExitStack, redirect_stdout
from dataclasses import asdict
from functools import partial
from pathlib import Path

from regraft.cli.common.secrets import secrets_from_blocks
from regraft.core.errors import UsageError
from regraft.flows.config import RunConfig, assignment, load_run_config
from regraft.run.entering import keep_apart
from regraft.stages.backup.restoring import restore
from regraft.stages.backup.sending import back_up_texts, backing_up_texts
from regraft.stages.destinations.owner import Sender
from regraft.stages.synthesize.entry import write_texts
from regraft.train.launch.backends import run_fingerprint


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
        if arguments.dry_run:
            from regraft.stages.synthesize import run  # Imported late, since a stage that is done does not need it.

            report = run.synthesize(plan, dry_run=True)
        else:
            report = backing_up_texts(sender, partial(write_texts, plan))
        if config.publish.backup and not arguments.dry_run:
            back_up_texts(sender)  # No later stage would try again, so a failure ends the command.
    print(json.dumps(asdict(report)) if arguments.json else "\n".join(report.lines()))


def _with_texts_restored(config: RunConfig, root: Path) -> Sender:
    """Fetches the generated texts from the backup, so that no request to the generator is paid for twice.

    Returns the Sender with which new texts are backed up.
    """
    if config.merge.out:
        keep_apart(Path(config.merge.out), root)
    settings = config.publish.model_copy(update={"to": None})
    sender = Sender(Path(config.merge.out or root), settings, run_fingerprint(config.job()))
    sender.check(str(settings.backup))
    restore(sender, only_texts=True)
    return sender
