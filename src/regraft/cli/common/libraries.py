"""Opens the documents that `regraft chat` answers from: those that the user names, or the passages that a run keeps."""

import logging
from argparse import Namespace
from pathlib import Path

from regraft.cli.common.speakers import run_with_passages
from regraft.core.errors import InputError
from regraft.core.formatting import counted
from regraft.data.files import Ledger
from regraft.data.kept_passages import documents_behind, kept_passages
from regraft.data.library import Library
from regraft.data.passages import passages_of_source
from regraft.data.questions import Question, read_questions
from regraft.data.records import read_records
from regraft.data.settings import PASSAGES, QUESTIONS, DataSettings, DataSource
from regraft.run.run_file import read_run_settings

log = logging.getLogger(__name__)


def library_for(arguments: Namespace) -> Library | None:
    """Returns the documents that all models of a chat answer from, or None if they answer from memory."""
    if arguments.from_memory:
        return None
    if arguments.documents is not None:
        path = Path(arguments.documents).expanduser().absolute()
        return library_of_run(path) if (path / PASSAGES).is_file() else _of_files(path)
    if not (roots := list(filter(None, map(run_with_passages, arguments.models)))):
        return None
    if len({documents_behind(root / PASSAGES) for root in roots}) > 1:
        log.warning("these runs have different documents. All answer from the first's; --documents names others")
    return library_of_run(roots[0])


def _of_files(path: Path) -> Library:
    source, ledger = DataSource(path=str(path)), Ledger()
    library = Library(passages_of_source(read_records(source, DataSettings(train=[source]), ledger), source))
    for note in (*(f"{file} is not read: {cause}." for file, cause in ledger.skipped.items()), *ledger.notes):
        log.warning("%s", note)
    if not library.size:
        library.close()
        raise InputError(f"{path}: holds no text to answer from. Give --documents a folder of documents, not of chats.")
    log.info("answering from %s of %s", counted(library.size, "passage"), path)
    return library


def library_of_run(root: Path) -> Library:
    """Returns the passages that a run keeps, with a threshold for declining that is set from its questions."""
    library = Library(kept_passages(root / PASSAGES))
    if not library.size:
        library.close()
        raise InputError(f"{root / PASSAGES}: holds no passage. Delete it and run `regraft synthesize`.")
    is_calibrated = any(library.calibrate(_questions_in(path)) for path in _question_files(root))
    log.info(
        "answering from %s of %s. The threshold for declining is %.2f, %s. --from-memory turns this off",
        counted(library.size, "passage"),
        root,
        library.threshold,
        "set from the run's questions" if is_calibrated else "the default",
    )
    return library


def _question_files(root: Path) -> list[Path]:
    """Returns those files of a run's questions that exist: first the user's, and then the generator's."""
    users = (read_run_settings(root).get("evaluate") or {}).get("questions")
    paths = [Path(users), root / QUESTIONS] if users else [root / QUESTIONS]
    return [path for path in paths if path.is_file() and path.stat().st_size]


def _questions_in(path: Path) -> list[Question]:
    try:
        return read_questions(path)
    except InputError as error:
        log.warning("%s So these questions do not set the threshold for declining", error)
        return []
