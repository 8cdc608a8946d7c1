"""Finds how much host memory this process may use."""

from contextlib import suppress
from pathlib import Path

import psutil


def memory_limit(proc: Path = Path("/proc"), cgroups: Path = Path("/sys/fs/cgroup")) -> int:
    """Returns the least of the machine's memory and the limits of all cgroups above this process, in bytes."""
    limits = [int(psutil.virtual_memory().total)]
    memberships = ["0::/", "0:memory:/"]  # In a container, the top of the mount is the container's own group.
    with suppress(OSError):
        memberships += (proc / "self/cgroup").read_text().splitlines()
    for line in memberships:
        _, controllers, group = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        top, file = (cgroups / "memory", "memory.limit_in_bytes") if controllers else (cgroups, "memory.max")
        own = Path(group.lstrip("/"))
        for folder in (own, *own.parents):
            with suppress(OSError, ValueError):  # The group is not mounted here, or its limit is "max".
                limits.append(int((top / folder / file).read_text()))
    return min(limits)
