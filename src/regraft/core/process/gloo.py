"""Keeps a rank that has finished its work from aborting as it exits.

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
    """Makes this process sleep briefly at exit, so that gloo's thread can take the GIL and finish."""
    atexit.register(time.sleep, _SECONDS_WITHOUT_THE_GIL)
