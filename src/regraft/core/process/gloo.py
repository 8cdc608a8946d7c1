"""Keeps a training process that uses torch's gloo backend from aborting as it exits after finishing its work.

gloo's own thread frees a collective's tensors after the caller has moved on, and needs the GIL to do so. If Python has
begun to shut down by then, the process dies of SIGABRT. `destroy_process_group` does not join that thread while a DDP
model holds the group, and torch has no call that waits for the thread.
"""

import atexit
import time
from functools import cache

_SECONDS_WITHOUT_THE_GIL = 0.2


@cache
def let_gloo_finish_at_exit() -> None:
    """Makes this process sleep briefly at exit, so that the thread of torch's gloo backend can finish first."""
    atexit.register(time.sleep, _SECONDS_WITHOUT_THE_GIL)
