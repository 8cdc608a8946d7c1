"""Prepares the built-in trainer's data before training starts, and warns if the run has too many or too few epochs."""

import math
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from regraft.checkpoints.layouts.checkpoint import Checkpoint
from regraft.checkpoints.layouts.discovery import find_checkpoints, newest_complete
from regraft.core import hub
from regraft.core.errors import UsageError, explaining_os_errors
from regraft.core.findings import Finding
from regraft.core.formatting import counted
from regraft.data.settings import TOKEN_CACHE, Written
from regraft.data.tokenizer import load_tokenizer, template_source
from regraft.run.attempts import leading_to, read_attempts
from regraft.train.estimates.data_size import DataSize
from regraft.train.launch.backends.base import Backend
from regraft.train.launch.installed import versions
from regraft.train.launch.job import Job

if TYPE_CHECKING:
    from regraft.data.prepared import Prepared
    from regraft.data.summary import SourceSummary, Summary

TRAINERS_EPOCHS = 3
_MANY_EPOCHS, _SLIVER = 10, 0.05
_FILES_NAMED = 50
_TRAINED = ("train", "synthetic", "replay")
_PREPARING_PACKAGES = ("regraft", "transformers", "tokenizers", "datasets")


@dataclass(frozen=True)
class Survey:
    """A run's prepared data, with the figures about it that preflight and `regraft data` show."""

    data: "Prepared"
    summary: "Summary"
    is_isolated: bool
    is_whole: bool  # False while `synthesize` still has texts to write.


def survey(backend: Backend, restart: bool) -> Survey:
    """Prepares and summarises the run's data, without loading any weights.

    The tokens are cached under ROOT, where the trainer finds them.
    """
    from regraft.data.prepared import Prepared  # Imported late, because it imports numpy.

    job = backend.job
    assert job.data
    base = hub.locate(job.base, weights=False)
    tokenizer = load_tokenizer(base, template_source(job.model.chat_source))
    present = Written(**{name: source for name, source in job.written if source and Path(source.path).exists()})
    resume = None if restart else newest_complete(find_checkpoints(job.root))
    with explaining_os_errors(job.root), _leaving_no_empty_folder(job.root / TOKEN_CACHE):
        data = Prepared(job.data, tokenizer, job.root / TOKEN_CACHE, job.evaluated, present, resuming=bool(resume))
        data.check_rows(base)
        summary = data.summary()
    if resume and not data.is_as_recorded:
        summary.warnings += _order_warnings(backend, resume)
    summary.epochs = _epochs(backend, summary)
    for source in (source for source in summary.sources if source.role in _TRAINED):
        source.epochs = summary.epochs * source.passes_an_epoch
    is_whole = present == job.written
    summary.warnings += _budget_warnings(summary) if is_whole else ()
    return Survey(data, summary, data.is_isolated_in(base), is_whole)


def size_of(found: Survey, job: Job) -> DataSize:
    """Returns the size that the surveyed data will have when the run trains on it."""
    sources = found.summary.sources
    own, roles = [source for source in sources if source.role == "train"], {source.role for source in sources}
    tokens, documents = sum(source.tokens_an_epoch for source in own), sum(source.documents or 0 for source in own)
    size = DataSize(tokens, documents, found.summary.sequences)
    return size.with_unwritten(job, texts="synthetic" not in roles, replay="replay" not in roles)


def _order_warnings(backend: Backend, resume: Checkpoint) -> Iterator[str]:
    """Yields a warning if tokenising the data again may have changed its order since the checkpoint `resume`."""
    from regraft.data.prepared import RECORD

    job = backend.job
    if 0 < job.number("max_steps") <= (resume.step or 0):  # No step is left to train.
        return
    attempts = leading_to(resume.step, read_attempts(job.root))
    if not attempts:
        yield (
            f"{resume.name} was saved by regraft 0.1 or by another trainer. Training goes on from its weights, "
            "optimizer and step, but the order of the data and the held-out text have changed. Text that "
            "data.validation_fraction now holds out may have been trained on. To start again, pass --restart."
        )
        return
    then, now = attempts[-1].versions, versions(job.train.venv)
    if (job.root / TOKEN_CACHE / RECORD).exists():
        cause = "the data, its settings or the cached tokens are not as they were"
    elif upgraded := [name for name in _PREPARING_PACKAGES if then.get(name) != now.get(name)]:
        cause = f"the run has no record of its tokens, and had another version of {' and '.join(upgraded)}"
    else:
        return
    yield (
        f"the data was prepared again, because {cause}. From {resume.name} on, the order of the data and the "
        "held-out text may differ."
    )


@contextmanager
def _leaving_no_empty_folder(cache: Path) -> Iterator[None]:
    """Deletes the token cache's folder and its parents if the `with` block created them and left them empty.

    So a run that is refused leaves no folder behind.
    """
    new = [folder for folder in (cache, *cache.parents) if not folder.exists()]
    try:
        yield
    finally:
        with suppress(OSError):
            for folder in new:
                folder.rmdir()


def findings_in(found: Survey) -> Iterator[Finding]:
    """Yields preflight's findings about the data: each source's size, the files that are not read, and the warnings."""
    summary = found.summary
    for source in summary.sources:
        yield Finding("ok", "data", f"{source.path}: {_in_words(source)}.")
    yield Finding("ok", "data", in_all(found))
    files = [*summary.skipped.items(), *summary.passed_over.items()]
    for path, cause in files[:_FILES_NAMED]:
        yield Finding("warning" if path in summary.skipped else "ok", "data", f"{path} is not read: {cause}.")
    if rest := len(files[_FILES_NAMED:]):
        yield Finding(
            "warning", "data", f"{counted(rest, 'more file')} will not be read. `regraft data` lists them all."
        )
    for warning in summary.warnings:
        yield Finding("warning", "data", warning)


def in_all(found: Survey) -> str:
    """Returns the sentences that sum up the run's data: its epochs, tokens and sequences."""
    summary = found.summary
    text = (
        f"the run makes {summary.epochs:.3g} epochs of {summary.tokens:,} tokens "
        f"in {counted(summary.sequences, 'sequence')}. "
        f"Packed documents {'do not attend' if found.is_isolated else 'attend'} to each other."
    )
    if not found.is_whole:
        text += " The texts that `synthesize` is yet to write are not counted."
    return text


def _in_words(source: "SourceSummary") -> str:
    parts = [counted(len(source.files), "file")] if source.files else []
    parts += [counted(source.documents, "document")] if source.documents else []
    parts.append(f"{source.tokens:,} tokens" + (f" for {source.role}" if source.role != "train" else ""))
    figures = {"held out": source.held_out, "removed as duplicates": source.removed}
    parts += [f"{count:,} {what}" for what, count in figures.items() if count]
    return ", ".join(parts + ([f"{source.epochs:.3g} epochs"] if source.epochs is not None else []))


def _epochs(backend: Backend, summary: "Summary") -> float:
    """Returns how many passes over the data the run makes, from `train.tokens`, `max_steps` or `num_train_epochs`."""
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
                f"{source.path}: the run makes {source.epochs:.0f} epochs over this source, so the model may learn it "
                "by heart "
                "and forget much else. Lower max_steps, num_train_epochs or train.tokens, or add data."
            )
    if summary.epochs is not None and summary.epochs < _SLIVER:
        yield (
            f"the budget covers only {summary.epochs:.2g} of an epoch, so most of the data is never seen. "
            "Raise max_steps or train.tokens."
        )
