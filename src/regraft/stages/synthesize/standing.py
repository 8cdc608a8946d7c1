"""Decides whether the texts and questions that release 0.1 wrote still stand.

That release did not keep its passages, and today's are cut differently. Asking again would pay twice, and would change
the data under a run that has trained on it.
"""

from regraft.checkpoints.layouts.discovery import find_checkpoints
from regraft.core.keys import key_of
from regraft.core.storage import replace_file
from regraft.data.edits import REPORT
from regraft.data.files import files_of
from regraft.data.settings import QUESTIONS, SYNTHETIC, TEXTS
from regraft.run.migrate import earlier_synthesis_report
from regraft.stages.synthesize.output import Report, Tally
from regraft.stages.synthesize.plan import Synthesis

_STANDS_FOR = (
    f"{SYNTHETIC}/.stands-for-v1"  # The key of the documents and settings that the texts were first kept with.
)


def standing_report(plan: Synthesis, documents: str) -> Report | None:
    """Returns release 0.1's report, if the user has changed nothing since it was written. `documents` is their key."""
    stored, wanted = earlier_synthesis_report(plan.root / REPORT), {}
    if plan.settings.writes_texts:
        wanted["texts"] = plan.root / TEXTS
    if plan.questions:
        wanted["questions"] = plan.root / QUESTIONS
    if not stored or not all(name in stored["files"] and path.exists() for name, path in wanted.items()):
        return None
    files = {
        name: Tally(**stored["files"][name] | {"path": str(path), "is_new": False}) for name, path in wanted.items()
    }
    report = Report(plan.generator_name, stored["passages"], stored["source_tokens"], stored["budget"], files=files)
    writing = plan.settings.model_dump(mode="json", exclude={"endpoint", "model", "device", "batch_size"})
    key = key_of([documents, writing, plan.questions, _name(plan.generator_name)])
    if not (mark := plan.root / _STANDS_FOR).exists() and _seems_unchanged(plan, report, stored["generator"]):
        replace_file(mark, key.encode())
    return report if mark.exists() and mark.read_text() == key else None


def _name(generator: str | None) -> str:
    return str(generator).rpartition("/")[2]


def _seems_unchanged(plan: Synthesis, report: Report, generator: str | None) -> bool:
    """True if the generator and the budget are the same, and the run has trained or no document is newer."""
    budget = round(plan.settings.times_of(report.source_tokens) * report.source_tokens)
    written = (plan.root / REPORT).stat().st_mtime_ns
    is_edited = any(path.stat().st_mtime_ns > written for source in plan.data.train for path in files_of(source))
    is_same = _name(generator) == _name(plan.generator_name) and budget == report.budget
    return is_same and (not is_edited or bool(find_checkpoints(plan.root)))
