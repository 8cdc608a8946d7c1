"""Keeps a rank that has done its work from aborting as it exits.

gloo's own thread frees a collective's tensors after the caller has gone on, and needs the GIL for that. If Python has
begun to shut down by the time it gets it, the process dies of SIGABRT. `destroy_process_group` does not join that
thread while a DDP model holds the group, and torch has no call that waits for it.
"""

import atexit
import time
from functools import cache

_SECONDS_WITHOUT_THE_GIL = 0.2


@cache
def let_gloo_finish_at_exit() -> None:
    atexit.register(time.sleep, _SECONDS_WITHOUT_THE_GIL)
