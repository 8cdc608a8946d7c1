"""The stage for stopping or deleting the rented machine.

It has only preflight's checks, because the machine is released after all stages have ended.
"""

from collections.abc import Iterator

from regraft.core.findings import Finding
from regraft.core.formatting import few
from regraft.core.masking import masked_words
from regraft.run.context import RunContext
from regraft.run.stage import Outlook, Stage
from regraft.stages.destinations.settings import publish_settings
from regraft.stages.destinations.survival import survives
from regraft.stages.release.releasing import release_commands


class Release(Stage):
    name = "release"

    def check(self, context: RunContext, outlook: Outlook) -> Iterator[Finding]:
        if not (settings := publish_settings(context.stages)).release:
            return
        yield Finding("ok", "release", f"the run ends with `{' '.join(masked_words(release_commands(settings)[0]))}`.")
        if not survives(folder := outlook.trainers_folder, settings):
            if not settings.backup or not survives(settings.backup, settings):
                message = (
                    f"releasing the machine would wipe {folder}, and no backup outlives the release, "
                    "so it will be held back."
                )
                yield Finding("warning", "release", message, "set publish.backup, or publish.lasting_folders.")
            elif context.retention is None:
                message = f"every checkpoint will be copied to {settings.backup} before the machine is released."
                yield Finding("warning", "release", message, "add `retention: {}` to keep fewer.")
        if wiped := [path for path in outlook.inputs if not survives(path, settings)]:
            message = f"releasing the machine might wipe {few(wiped)}, which regraft does not copy."
            yield Finding("warning", "release", message, "keep a copy elsewhere.")
