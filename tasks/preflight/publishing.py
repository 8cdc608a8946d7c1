"""Checks of where copies go, and of what releasing the machine would mean."""

from collections.abc import Iterator

from regraft.core.findings import Finding
from regraft.core.formatting import few, size_text
from regraft.core.masking import masked_words
from regraft.stages.backup.restoring import copy_to_restore
from regraft.stages.destinations.owner import Sender
from regraft.stages.destinations.settings import PublishSettings
from regraft.stages.destinations.survival import survives
from regraft.stages.destinations.transfer import reaching
from regraft.stages.release.releasing import release_commands
from regraft.train.launch.job import Job


def check_destination(sender: Sender, url: str, restart: bool) -> Iterator[Finding]:
    sender.check(url, restart)
    yield Finding("ok", "publish", f"{url} can be written.")
    if url == sender.settings.backup:
        with reaching(url) as store:
            found = copy_to_restore(store, sender.root)
        if found:
            yield Finding("ok", "restore", f"{found.name}, {size_text(found.size)}, will be fetched from {url}.")


def check_release(job: Job, settings: PublishSettings, cleans_up: bool) -> Iterator[Finding]:
    yield Finding("ok", "release", f"the run ends with `{' '.join(masked_words(release_commands(settings)[0]))}`.")
    if not survives(job.root, settings):
        if not settings.backup or not survives(settings.backup, settings):
            message = f"it would wipe {job.root}, and there is no backup that outlives it, so it will be held back."
            yield Finding("warning", "release", message, "set publish.backup, or publish.lasting_folders.")
        elif not cleans_up:
            message = f"every checkpoint will first be copied to {settings.backup}."
            yield Finding("warning", "release", message, "add `retention: {}` to keep fewer.")
    inputs = [
        *job.model.model_dump().values(),
        job.train.script,
        *(each.path for each in (job.data.train if job.data else ())),
    ]
    if wiped := [each for each in inputs if each and not survives(each, settings)]:
        message = f"it may wipe {few(wiped)}, which regraft does not copy."
        yield Finding("warning", "release", message, "keep a copy elsewhere.")
