"""Writes a run's texts unless they are done. This module is quick to import, and so is finding that they are."""

import logging
from contextlib import suppress
from dataclasses import asdict
from importlib.metadata import version
from pathlib import Path

from regraft.core.errors import RegraftError, explaining_os_errors
from regraft.core.keys import key_of
from regraft.core.storage import json_bytes, read_json, replace_file
from regraft.data.files import files_of
from regraft.data.settings import SYNTHETIC
from regraft.stages.synthesize.output import Report, Tally
from regraft.stages.synthesize.plan import Synthesis

_DONE = ".regraft/synthesized-v1.json"  # The last report, with the key of all that it was made from.

log = logging.getLogger(__name__)


def write_texts(plan: Synthesis) -> Report:
    with explaining_os_errors(plan.root):
        inputs = _inputs_key(plan)
        if (report := _report_if_done(plan, inputs)) is None:
            from regraft.stages.synthesize.run import synthesize

            report = synthesize(plan)
            replace_file(plan.root / _DONE, json_bytes({"key": _done_key(plan, inputs), "report": asdict(report)}))
    for warning in report.warnings:
        log.warning("%s", warning)
    return report


def _report_if_done(plan: Synthesis, inputs: str) -> Report | None:
    with suppress(RegraftError, OSError, LookupError, TypeError):  # The file only saves time, so it may be anything.
        stored = read_json(plan.root / _DONE)
        if stored["key"] == _done_key(plan, inputs):
            files = {name: Tally(**tally | {"is_new": False}) for name, tally in stored["report"]["files"].items()}
            return Report(**stored["report"] | {"files": files, "asked": 0})
    return None


def _inputs_key(plan: Synthesis) -> str:
    """Returns a key that changes with any setting, and whenever a file that the stage reads is touched."""
    data = plan.data
    files = [path for source in (*data.train, *data.validation, *plan.evaluated) for path in files_of(source)]
    files += [path for name in (plan.model.base, plan.model.chat_source) if name for path in _files_in(Path(name))]
    sections = [section.model_dump(mode="json") for section in (plan.model, data, plan.settings)]
    return key_of([version("regraft"), sections, plan.questions, plan.trained_tokens, plan.restart, _stamps(files)])


def _done_key(plan: Synthesis, inputs: str) -> str:
    return key_of([inputs, _stamps(_files_in(plan.root / SYNTHETIC))])


def _files_in(folder: Path) -> list[Path]:
    return sorted(path for path in folder.glob("[!.]*") if path.is_file()) if folder.is_absolute() else []


def _stamps(files: list[Path]) -> list[tuple[str, int, int]]:
    return [(str(path), (status := path.stat()).st_size, status.st_ctime_ns) for path in files]
