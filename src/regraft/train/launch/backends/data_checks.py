"""Prepares the built-in trainer's data before it starts, and holds that against the run's budget."""

import math
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from regraft.core import hub
from regraft.core.errors import UsageError, explaining_os_errors
from regraft.core.findings import Finding
from regraft.core.formatting import counted
from regraft.data import first_release
from regraft.data.settings import TOKEN_CACHE, Written
from regraft.data.tokenizer import load_tokenizer, template_source
from regraft.train.launch.backends.base import Backend

if TYPE_CHECKING:
    from regraft.data.prepared import Prepared
    from regraft.data.summary import SourceSummary, Summary

TRAINERS_EPOCHS = 3
_MANY_EPOCHS, _SLIVER = 10, 0.05
_FILES_NAMED = 50
_TRAINED = ("train", "synthetic", "replay")


@dataclass(frozen=True)
class Survey:
    data: "Prepared"
    summary: "Summary"
    is_isolated: bool
    is_whole: bool  # Nothing is yet to be written by `synthesize`.


def survey(backend: Backend, restart: bool) -> Survey:
    """Needs no weights. What it tokenises is cached under ROOT, where the trainer finds it."""
    from regraft.data.prepared import way_of_preparing  # It imports numpy.

    job = backend.job
    assert job.data
    base = hub.locate(job.base, weights=False)
    tokenizer = load_tokenizer(base, template_source(job.model.chat_source))
    present = Written(**{name: each for name, each in job.written if each and Path(each.path).exists()})
    with explaining_os_errors(job.root), _leaving_no_empty_folder(job.root / TOKEN_CACHE):
        prepare = way_of_preparing(not restart and first_release.began(job.root))
        data = prepare(job.data, tokenizer, job.root / TOKEN_CACHE, job.evaluated, present)
        data.check_rows(base)
        summary = data.summary()
    summary.epochs = _epochs(backend, summary)
    for source in (each for each in summary.sources if each.role in _TRAINED):
        source.epochs = summary.epochs * source.passes_an_epoch
    is_whole = present == job.written
    summary.warnings += _budget_warnings(summary) if is_whole else ()
    return Survey(data, summary, data.is_isolated_in(base), is_whole)


@contextmanager
def _leaving_no_empty_folder(cache: Path) -> Iterator[None]:
    """A run that is refused before anything is cached leaves nothing behind."""
    new = [each for each in (cache, *cache.parents) if not each.exists()]
    try:
        yield
    finally:
        with suppress(OSError):
            for folder in new:
                folder.rmdir()


def findings_in(found: Survey) -> Iterator[Finding]:
    summary = found.summary
    for source in summary.sources:
        yield Finding("ok", "data", f"{source.path}: {_in_words(source)}.")
    yield Finding("ok", "data", in_all(found))
    files = [*summary.skipped.items(), *summary.passed_over.items()]
    for path, cause in files[:_FILES_NAMED]:
        yield Finding("warning" if path in summary.skipped else "ok", "data", f"{path} is not read: {cause}.")
    if rest := len(files[_FILES_NAMED:]):
        yield Finding("warning", "data", f"{counted(rest, 'more file')} are not read. `regraft data` names all.")
    for warning in summary.warnings:
        yield Finding("warning", "data", warning)


def in_all(found: Survey) -> str:
    summary = found.summary
    return (
        f"the run makes {summary.epochs:.3g} epochs of {summary.tokens:,} tokens in {summary.sequences:,} sequences. "
        f"Packed documents {'do not attend' if found.is_isolated else 'attend'} to each other."
    ) + " The texts that `synthesize` is yet to write come on top." * (not found.is_whole)


def _in_words(source: "SourceSummary") -> str:
    parts = [counted(len(source.files), "file")] if source.files else []
    parts += [counted(source.documents, "document")] if source.documents else []
    parts.append(f"{source.tokens:,} tokens" + (f" for {source.role}" if source.role != "train" else ""))
    figures = {"held out": source.held_out, "removed as duplicates": source.removed}
    parts += [f"{count:,} {what}" for what, count in figures.items() if count]
    return ", ".join(parts + ([f"{source.epochs:.3g} epochs"] if source.epochs is not None else []))


def _epochs(backend: Backend, summary: "Summary") -> float:
    job = backend.job
    if job.train.tokens:
        return job.train.tokens / summary.tokens
    if (steps := job.number("max_steps")) <= 0:
        return job.number("num_train_epochs", TRAINERS_EPOCHS)
    processes = job.train.nodes * (job.train.processes if isinstance(job.train.processes, int) else 1)
    with suppress(UsageError):  # This may be a laptop, without the run's GPUs.
        processes = backend.place().world_size
    # An epoch's last step may have fewer sequences.
    return steps / math.ceil(summary.sequences / (job.batch.micro * job.batch.accumulation * processes))


def _budget_warnings(summary: "Summary") -> Iterator[str]:
    for source in summary.sources:
        if source.epochs and source.epochs > _MANY_EPOCHS:
            yield (
                f"{source.path}: the run makes {source.epochs:.0f} epochs over it, so the model may learn it by heart "
                "and forget much else. Lower the budget, or add data."
            )
    if summary.epochs is not None and summary.epochs < _SLIVER:
        yield (
            f"the budget covers only {summary.epochs:.2g} of an epoch, so most of the data is never seen. "
            "Raise max_steps or train.tokens."
        )
