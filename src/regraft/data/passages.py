"""Cuts documents into passages, each of which carries its document's title."""

import re
import textwrap
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import NamedTuple

from regraft.core.errors import InputError
from regraft.data.records import Record
from regraft.data.wording import sentences

PASSAGE_CHARACTERS = 800
_LONGEST_TITLE = 100
# A heading starts with `#`, or is underlined. The group that matches holds the heading's text.
_HEADING = re.compile(r"#{1,6} +(.+?)[ #]*(?:\n|$)|(?:[=~*-]{3,}\n)?(\w.*)\n[=~*^-]{3,} *(?:\n|$)")
_FRONT_MATTER = re.compile(r"---\n(?:\w.*:.*\n|[ -] .*\n)+---\n")
_OF_A_RECORD = re.compile(r", (line|row|item) \d+$")
_PARAGRAPH = re.compile(r"```.*?```|\S.*?(?=\n\s*\n|\n#{1,6} |\Z)", re.DOTALL)


class Passage(NamedTuple):
    """A few paragraphs of a document, with the place that they come from and their title."""

    source: str
    title: str
    text: str

    def titled(self, text: str | None = None) -> str:
        """Returns the passage's text, or else `text`, with the title on a line before it."""
        return f"{self.title}\n{self.text if text is None else text}".strip()


def documents_in(records: Iterable[Record]) -> Iterator[Iterator[Record]]:
    """Groups records into documents. A long document comes as several records."""
    remaining = iter(records)

    def document(record: Record) -> Iterator[Record]:
        while True:
            if record.content is None:
                raise InputError(f"{record.place}: {record.problem}.")
            yield record
            if not record.continues:
                return
            record = next(remaining)

    for first in remaining:
        yield (current := document(first))
        for _ in current:  # Skips the records that the caller has not read.
            pass


def passages_in(document: Iterator[Record], characters: int = PASSAGE_CHARACTERS) -> Iterator[Passage]:
    """Yields a document's passages. A conversation has none.

    Each heading starts a new passage, so an edit changes no passage outside its own section.
    """
    first = next(document)
    if not isinstance(first.content, str):
        return
    title, text = _title_and_text(first, first.content)
    cutter = _Cutter(first.place, title, characters)
    for piece in chain([text], (str(record.content) for record in document)):
        for paragraph in _PARAGRAPH.finditer(piece):
            yield from cutter.add(paragraph[0].strip())
    yield from cutter.flush()


def _title_and_text(record: Record, text: str) -> tuple[str, str]:
    """Returns a document's title, and its text without the title.

    The title comes from the front matter or the record. Else it is the first line, if that looks like a title, or the
    file's name.
    """
    text, title = text.lstrip("\ufeff \n"), record.title
    if matter := _FRONT_MATTER.match(text):
        named = re.search(r"^title: *['\"]?(.+?)['\"]?$", matter[0], re.MULTILINE)
        text, title = text[matter.end() :].lstrip(), named[1] if named else title
    if title:
        return title, text
    if heading := _HEADING.match(text):
        return heading[1] or heading[2], text[heading.end() :]
    line, _, rest = text.partition("\n")
    if rest[:1] == "\n" and len(line) <= _LONGEST_TITLE and line[:1].isalnum() and line.rstrip()[-1] not in ".!?:,":
        return line.strip(), rest
    name = "" if _OF_A_RECORD.search(record.place) else Path(record.place).name.partition(".")[0]
    return re.sub(r"[_-]+", " ", name), text


@dataclass
class _Cutter:
    """Collects a document's paragraphs into passages of at most `characters` characters."""

    source: str
    title: str
    characters: int
    section: str = ""
    text: str = ""

    def add(self, paragraph: str) -> Iterator[Passage]:
        while heading := _HEADING.match(paragraph):
            yield from self.flush()
            self.section, paragraph = heading[1] or heading[2], paragraph[heading.end() :].strip()
        parts = [paragraph]
        if len(paragraph) > self.characters:
            parts = [part for sentence in sentences(paragraph) for part in textwrap.wrap(sentence, self.characters)]
        for number, part in enumerate(filter(None, parts)):
            if len(self.text) + len(part) > self.characters:
                yield from self.flush()
            self.text += ("\n\n" if not number else "\n" if part[0] in "|-*" else " ") + part

    def flush(self) -> Iterator[Passage]:
        names = dict.fromkeys(" ".join(name.split())[:_LONGEST_TITLE] for name in (self.title, self.section) if name)
        text, self.text = self.text.strip(), ""
        if text:
            yield Passage(self.source, ": ".join(names), text)
