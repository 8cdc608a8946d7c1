"""What a flow calls in a child. The stage's own modules import too much for the flow's process."""

import logging
import threading

from regraft.errors import RegraftError
from regraft.publish.backup import back_up_texts
from regraft.publish.owner import Sender
from regraft.synthesize.output import Report
from regraft.synthesize.plan import Synthesis

_BACKUP_SECONDS = 300.0

log = logging.getLogger(__name__)


def write_texts(plan: Synthesis, sender: Sender) -> Report:
    """Every reply was paid for, so the backup gets them now and then, and at the end, however the writing ends."""
    from regraft.synthesize.run import synthesize

    if not sender.settings.backup:
        return synthesize(plan)
    done = threading.Event()

    def back_up_now_and_then() -> None:
        while not done.wait(_BACKUP_SECONDS):
            _try_to_back_up(sender)

    beside = threading.Thread(target=back_up_now_and_then, daemon=True)
    beside.start()
    try:
        return synthesize(plan)
    finally:
        done.set()
        beside.join()
        _try_to_back_up(sender)


def _try_to_back_up(sender: Sender) -> None:
    """A failure does not stop the run here: the stage `back up` tries again, and fails the run if it cannot either."""
    try:
        back_up_texts(sender)
    except RegraftError as error:
        log.warning("the generated texts are not backed up yet: %s", error)
