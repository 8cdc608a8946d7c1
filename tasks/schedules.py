"""`regraft schedule`: one schedule of the deployment `merge/scheduled` for each ROOT, with its own parameters."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

import httpx
from prefect.client.orchestration import SyncPrefectClient, get_client
from prefect.client.schemas.actions import DeploymentUpdate
from prefect.client.schemas.schedules import CronSchedule
from prefect.exceptions import ObjectNotFound
from prefect.settings import get_current_settings

from regraft.checkpoints.layouts.places import trainers_folder
from regraft.core.errors import RegraftError, UsageError
from regraft.run.entering import only_run_below
from regraft.tasks.embedded import require_server

SCHEDULED = "merge/scheduled"
_UNUSED = {"schedule": {"cron": "*/10 * * * *"}, "active": False}  # As prefect.yaml has it.


class Schedule(NamedTuple):
    parameters: dict[str, Any]
    timetable: Any
    active: bool

    @property
    def root(self) -> str:
        return str(self.parameters["root"])

    def is_of(self, folder: str) -> bool:
        """True if `folder` names this schedule's run, as its trainer's folder or as the folder of its grafts."""
        config = self.parameters.get("config")
        out = self.parameters.get("out") or (isinstance(config, dict) and (config.get("merge") or {}).get("out"))
        return any(not _names_of(name).isdisjoint(_names_of(folder)) for name in (self.root, out) if name)

    @property
    def when(self) -> str:
        return str(getattr(self.timetable, "cron", self.timetable))


def _names_of(folder: str) -> set[Path]:
    names = {Path(folder).resolve()}
    with suppress(RegraftError, OSError):  # A schedule can be removed after its folder has gone.
        trainers = trainers_folder(Path(folder))
        names |= {name.resolve() for name in (trainers, only_run_below(trainers)) if name}
    return names


def add(parameters: dict[str, Any], cron: str) -> None:
    try:
        timetable = CronSchedule(cron=cron)
    except ValueError:
        raise UsageError(f"--cron {cron!r}: is no cron line. Every ten minutes is '*/10 * * * *'.") from None
    others = [schedule for schedule in listed() if not schedule.is_of(parameters["root"])]
    write([*others, Schedule(parameters, timetable, True)])


def remove(root: str) -> None:
    if not any(schedule.is_of(root) for schedule in listed()):
        raise UsageError(f"{root}: has no schedule. `regraft schedule --list` shows those that there are.")
    write([schedule for schedule in read() if not schedule.is_of(root)])


def listed() -> list[Schedule]:
    if not get_current_settings().api.url:
        raise UsageError("a schedule needs a server. Start `regraft up`, and set PREFECT_API_URL as it says.")
    require_server()
    if _deployment() is None:
        raise RegraftError(f"the server has no deployment {SCHEDULED}. `regraft up` registers it.")
    return read()


def read() -> list[Schedule]:
    """Returns the schedules of the deployment `merge/scheduled`, one for each ROOT.

    The deployment's own parameters fill in what a schedule leaves out, which schedules made by release 0.1 need.
    """
    if (deployment := _deployment()) is None:
        return []
    found = [
        Schedule(deployment.parameters | stored.parameters, stored.schedule, stored.active)
        for stored in deployment.schedules
    ]
    return sorted(
        (schedule for schedule in found if schedule.parameters.get("root")),
        key=lambda schedule: schedule.root == deployment.parameters.get("root"),
    )


def write(schedules: list[Schedule]) -> None:
    """Replaces the schedules of the deployment `merge/scheduled` on Prefect's server.

    The last schedule's parameters also become the deployment's, for a run that is started by hand.
    """
    names = {name for schedule in schedules for name in schedule.parameters}
    # Each names every parameter, so that none takes another's inputs, or its consent to delete.
    blank = {name: False if name in ("watch", "redo_final") else None for name in names}
    complete = [blank | schedule.parameters | {"scheduled": True} for schedule in schedules]
    listing = [
        {"schedule": schedule.timetable, "active": schedule.active, "parameters": parameters}
        for schedule, parameters in zip(schedules, complete, strict=True)
    ]
    update = {"parameters": complete[-1] if complete else {"scheduled": True}, "schedules": listing or [_UNUSED]}
    with _client() as client:
        client.update_deployment(_deployment().id, DeploymentUpdate.model_validate(update))


def _deployment() -> Any:
    with _client() as client:
        try:
            return client.read_deployment_by_name(SCHEDULED)
        except ObjectNotFound:
            return None


@contextmanager
def _client() -> Iterator[SyncPrefectClient]:
    try:
        with get_client(sync_client=True) as client:
            yield client
    except httpx.HTTPError as error:  # Its text has the address, which may hold a password.
        cause = (
            f"status {error.response.status_code}" if isinstance(error, httpx.HTTPStatusError) else type(error).__name__
        )
        raise RegraftError(
            f"Prefect's server failed on a request about {SCHEDULED} ({cause}). See its log, and run the command again."
        ) from None
