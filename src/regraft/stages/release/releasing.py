"""Gives the machine back, once nothing is at work on it and nothing would be lost."""

import logging
import os
import re
import shlex
import shutil
import threading
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

from regraft.checkpoints.layouts.discovery import find_checkpoints, newest_complete
from regraft.checkpoints.layouts.places import folders_of_run, trainers_folder
from regraft.core.errors import BusyError, RegraftError, UsageError, explaining_os_errors
from regraft.core.masking import masked_words
from regraft.core.process.pool import call_in_child
from regraft.core.process.supervisor import Command, describe_status, started
from regraft.run.activity import our_open_files, why_in_use
from regraft.run.keeping import HeldBackError, Stages
from regraft.run.locks import lock_in, trainer_lock
from regraft.stages.destinations.owner import Sender
from regraft.stages.destinations.settings import PublishSettings
from regraft.stages.release.wiping import secure

_SETTLING_SECONDS = 5  # The other nodes end a moment after node 0.
_COMMAND_SECONDS = 600
_LINES_KEPT = 200
_STOP_FAILED = re.compile(r'pod "\S+" stop failed; status is \S+')  # The older spelling then exits with 0.

log = logging.getLogger(__name__)


def release_commands(settings: PublishSettings) -> list[list[str]]:
    """Returns the commands that stop or delete the rented machine, to be tried in turn.

    For RunPod there is a second command, for runpodctl before version 2. Raises if none can be run.
    """
    if isinstance(settings.release, list):
        commands = [settings.release]
    elif pod := os.environ.get("RUNPOD_POD_ID", "").strip():
        verb, older = ("stop", "stop") if settings.release == "stop" else ("delete", "remove")
        commands = [["runpodctl", "pod", verb, pod], ["runpodctl", older, "pod", pod]]
    else:
        raise UsageError(
            "publish.release: RUNPOD_POD_ID is not set, so this machine is not a RunPod pod. "
            "Set publish.release to the command that shuts this machine down, as a list, such as [sudo, poweroff]."
        )
    if not shutil.which(commands[0][0]):
        raise UsageError(f"publish.release: there is no program {commands[0][0]}. Install it, or give its whole path.")
    return commands


def release(sender: Sender, stages: Stages, top: Path, trained_here: bool, last_words: Callable[[], None]) -> None:
    """Releases the machine, or raises HeldBackError with what is in the way.

    `top` is ROOT, or the folder that holds ROOT and its logs. `last_words` is called just before the release.
    """
    root, commands = sender.root, release_commands(sender.settings)
    newest = newest_complete(checkpoints := find_checkpoints(root))
    if not checkpoints:
        raise HeldBackError(f"{root} holds no checkpoint, so the trainer may have saved elsewhere")
    may_be_training = not trained_here and not (newest and newest.is_end_of_run)
    locked = source if ((source := trainers_folder(root)) / ".regraft").is_dir() else root
    try:
        with explaining_os_errors(root), lock_in(locked, trainer_lock(), root):
            _require_quiet(root, may_be_training)
            for folder in (top, *(folder for folder in folders_of_run(root) if not folder.is_relative_to(top))):
                call_in_child(
                    "the last copies", partial(secure, sender, stages, folder, our_open_files()), threading.Event()
                )
            _require_quiet(root, may_be_training)
            last_words()
            os.sync()
            _run(commands, sender.settings)
    except BusyError:
        raise HeldBackError(f"a trainer is alive in {root}") from None


def _require_quiet(root: Path, may_be_training: bool) -> None:
    deadline = time.monotonic() + _SETTLING_SECONDS
    folders = [folder for folder in {root, trainers_folder(root)} if folder.is_dir()]
    while reason := next(
        filter(None, (why_in_use(folder, [trainer_lock()], may_be_training) for folder in folders)), None
    ):
        if time.monotonic() > deadline:
            raise HeldBackError(reason)
        time.sleep(0.5)


def _run(commands: list[list[str]], settings: PublishSettings) -> None:
    """Runs the commands that release the machine, in turn, until one works.

    Raises if none does. runpodctl's two spellings use two APIs, and a pod's own key may be good for only one.
    """
    seconds, refusals = 0 if isinstance(settings.release, list) else settings.release_seconds, []
    for argv in commands:
        log.info("%s", shown := shlex.join(masked_words(argv)))
        if not (refusal := _refusal_of(argv)):
            if not seconds:
                return
            log.info("the command was accepted. This process now ends with the pod")
            time.sleep(seconds)
            refusal = f"was accepted, but the pod is still running {seconds:g} s later"
        refusals.append(f"`{shown}` {refusal}")
    raise RegraftError("; ".join(refusals) + ". Nothing is lost. Stop or delete the machine by hand")


def _refusal_of(argv: list[str]) -> str | None:
    """Runs a command, and returns how it failed, or None if it was accepted."""
    lines, deadline = list[str](), time.monotonic() + _COMMAND_SECONDS
    with started(Command(argv)) as child:
        for new_lines in child.ticks():
            lines = [*lines, *new_lines][-_LINES_KEPT:]
            if time.monotonic() > deadline:
                child.kill()
    if child.status:
        causes = [line for line in lines if "error" in line.lower()][-1:] or lines[-3:]
        return f"{describe_status(child.status)}: {' '.join(causes)}"
    # The rest is left unsaid: runpodctl prints the pod's variables.
    return next((f"said: {line}" for line in lines if _STOP_FAILED.fullmatch(line)), None)
