"""`regraft clean`: deletes what the retention policy allows."""

from argparse import Namespace

from regraft.cli.common.secrets import secrets_from_blocks
from regraft.cli.status import planned_clean_up, print_plan
from regraft.core.errors import RegraftError, UnfinishedError
from regraft.core.formatting import counted, few, size_text
from regraft.run.retention import delete
from regraft.run.staging import remove_stale_staging_files


def clean(arguments: Namespace) -> None:
    root, spec, config, plan = planned_clean_up(arguments)
    assert config.retention
    if not arguments.dry_run:
        remove_stale_staging_files(root)
    if arguments.dry_run or not plan.deletions:
        print_plan(root, plan)
        return
    # Checking the uploaded copies may need credentials.
    with secrets_from_blocks({} if config.retention.allow_unpublished else config.publish.secrets):
        cleaned = delete.clean(root, spec, config.retention, config.stages())
    freed = sum(cleaned.freed.values())
    print(f"{root}: freed {size_text(freed)} from {counted(len(cleaned.freed), 'checkpoint')}")
    if cleaned.failures:
        raise RegraftError(
            f"{few(cleaned.failures)} failed the checks above, and kept the weights. Run `regraft merge`."
        )
    if cleaned.busy:
        raise UnfinishedError(f"another process is working on {few(cleaned.busy)}. Run the same command again later.")
