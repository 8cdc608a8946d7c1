"""`regraft restore`: fetches a run from its backup."""

import shlex
from argparse import Namespace
from pathlib import Path

from regraft.checkpoints.layouts.places import is_apart
from regraft.cli.common.layers import absolute_root
from regraft.core.formatting import counted
from regraft.flows.config import validated
from regraft.run.entering import keep_apart
from regraft.stages.backup.restoring import restore_everything
from regraft.stages.destinations.settings import PublishSettings


def restore(arguments: Namespace) -> None:
    given = {"backup": arguments.backup, "to": arguments.published}
    settings, root = validated(PublishSettings, given, Path.cwd(), "the destinations"), absolute_root(arguments.root)
    if arguments.out and not is_apart(root):
        keep_apart(out := absolute_root(arguments.out), root)
        root = out
    fetched = restore_everything(root, settings)
    for path in fetched:
        print(path)
    print(f"{root}: fetched {counted(len(fetched), 'model')}. Next: regraft status {shlex.quote(str(root))}")
