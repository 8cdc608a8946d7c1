"""Reads a file of questions, which the user or a generator has written."""

from pathlib import Path
from typing import Any, NamedTuple

from regraft.core.errors import InputError
from regraft.data.passages import Passage
from regraft.data.streams import NOT_UNICODE, first_bad_character, json_rows


class Question(NamedTuple):
    """A question with its right answers, and perhaps the passage that it was written from."""

    text: str
    answers: list[str]
    passage: Passage | None = None
    written_by: str = ""  # The name of the model that wrote the question. Empty if the user did.


def read_questions(path: Path) -> list[Question]:
    """Returns the questions in a JSONL file. Raises at the first bad line."""
    if not path.is_file():
        raise InputError(f"{path}: no such file. Correct evaluate.questions.")
    if not (questions := [_question(place, row) for place, row in json_rows(path)]):
        raise InputError(f"{path}: holds no question. Is it the right file?")
    return questions


def _question(place: str, row: Any) -> Question:
    if isinstance(row, ValueError):
        raise InputError(f"{place}: {row}.")
    fields = row if isinstance(row, dict) else {}
    answer = fields.get("answer", fields.get("answers"))
    parts = [fields.get("question"), *(answer if isinstance(answer, list) and answer else [answer])]
    texts = list(map(_text, parts))
    if not all(texts):
        raise InputError(f'{place}: needs a question and its answer. Write {{"question": "…", "answer": "…"}}.')
    if first_bad_character("".join(texts)) is not None:
        raise InputError(f"{place}: {NOT_UNICODE}.")
    source, title, passage, author = (_text(fields.get(key)) for key in ("source", "title", "passage", "written_by"))
    return Question(texts[0], texts[1:], Passage(source or place, title, passage) if passage else None, author)


def _text(part: Any) -> str:
    return str(part).replace("\xa0", " ").strip() if isinstance(part, str | int | float) else ""
