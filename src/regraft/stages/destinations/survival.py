"""Says which places outlive the release of the machine."""

import os
from pathlib import Path

from regraft.stages.destinations.settings import PublishSettings

POD_VOLUME = Path("/workspace")


def survives(location: str | Path, settings: PublishSettings) -> bool:
    """True if a path, a URL or a hub id is still there after the rented machine is stopped or deleted.

    If that is not certain, the answer is False.
    """
    if not str(location).startswith("/"):
        return True
    path, lasting = Path(location).resolve(), [Path(folder).resolve() for folder in settings.lasting_folders]
    if settings.release in ("stop", "delete"):
        existing = next(place for place in (path, *path.parents) if place.exists())
        if existing.stat().st_dev == Path("/").stat().st_dev:  # The container's disk: a volume is not mounted there.
            return False
        # Stopping keeps the pod's volume. Deleting keeps only a network volume, which takes its place.
        if settings.release == "stop" or os.environ.get("RUNPOD_VOLUME_ID"):
            lasting.append(POD_VOLUME)
    return any(map(path.is_relative_to, lasting))
