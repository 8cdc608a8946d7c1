"""Cuts documents into passages, each of which can be understood alone."""

from collections.abc import Iterable, Iterator
from itertools import chain
from pathlib import Path
from typing import NamedTuple

from regraft.core.errors import InputError
from regraft.data.cutting import Cutter
from regraft.data.documents.blocks import Block, Document
from regraft.data.documents.limits import MOST_MARKUP_BYTES
from regraft.data.documents.printed_pages import is_printed_page, read_printed_page
from regraft.data.records import Record
from regraft.data.settings import DataSource
from regraft.data.streams import kind_of
from regraft.data.titles import collection_of, name_of, title_from

PASSAGE_CHARACTERS = 800
_LONGEST_TITLE_LINE = 100


class Passage(NamedTuple):
    """A few paragraphs of a document, with the place that they come from and their title."""

    source: str
    title: str
    text: str
    page: int | None = None  # The page or slide on which the passage starts, counted from 1.

    @property
    def content(self) -> tuple[str, str]:
        """The title and the text, which stay the same if the file is moved."""
        return self.title, self.text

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


def passages_in(
    document: Iterator[Record], source: DataSource, characters: int = PASSAGE_CHARACTERS
) -> Iterator[Passage]:
    """Yields the passages of one of a source's documents. A conversation has none.

    Each heading starts a new passage, so an edit changes no passage outside its own section.
    """
    first = next(document)
    if not isinstance(first.content, str):
        return
    parts = _parts_of(first, chain([first], document))
    start, file = next(parts), None if first.is_row else Path(first.place)
    title, blocks = _title_and_blocks(start, first)
    collection = collection_of(file, Path(source.path)) if file and source.collection is None else source.collection
    headings: list[Block] = []
    cutter = Cutter(characters)
    # The last heading is only there to end the last passage.
    for block in chain(blocks, (block for part in parts for block in part.blocks), [Block("heading", "")]):
        for text, page in cutter.finish() if block.kind == "heading" else cutter.add(block):
            names = [collection or "", title, *(heading.text for heading in headings)]
            yield Passage(first.place, title_from(names), text, page)
        if block.kind == "heading":
            headings = [*(heading for heading in headings if heading.level < block.level), block]


def passages_of_source(records: Iterable[Record], source: DataSource) -> Iterator[Passage]:
    """Yields the passages of every document among a source's records."""
    for document in documents_in(records):
        yield from passages_in(document, source)


def _parts_of(first: Record, records: Iterator[Record]) -> Iterator[Document]:
    """Yields the blocks of a document whose first record is `first`, a part at a time."""
    from regraft.data.documents.markdown import read_markdown  # The parsers are imported late, to keep start-up quick.

    kind, pieces = "" if first.is_row else kind_of(Path(first.place)), (str(record.content) for record in records)
    if first.converted:
        yield from filter(None, (record.converted for record in records))
    elif kind == ".rst":
        from regraft.data.documents.rst import read_rst

        yield read_rst(_whole(pieces, first.place))
    elif is_printed_page(str(first.content)):
        yield read_printed_page(_whole(pieces, first.place))
    else:
        yield from read_markdown(pieces, "markdown" if kind in (".md", ".markdown") else "text")


def _whole(pieces: Iterable[str], place: str) -> str:
    text = ""
    for piece in pieces:
        if len(text := text + piece) > MOST_MARKUP_BYTES:
            raise InputError(f"{place}: is over the limit of {MOST_MARKUP_BYTES:,} characters. Split it.")
    return text


def _title_and_blocks(document: Document, record: Record) -> tuple[str, list[Block]]:
    """Returns a document's title, and its blocks without the one that only shows that title.

    The title is the one that the file or the record declares. Else it is the first heading, if no other is as high, or
    a first line that looks like a title, or the file's name.
    """
    blocks, title = document.blocks, document.title or record.title
    first, rest = blocks[0] if blocks else Block("code", ""), blocks[1:]
    if first.kind == "heading":
        is_highest = all(block.level > first.level for block in rest if block.kind == "heading")
        if first.text == title or (not title and (is_highest or record.is_row)):
            return first.text, rest
    elif not title and first.kind == "paragraph" and rest and len(first.text) <= _LONGEST_TITLE_LINE:
        is_plain = not record.converted and not any(block.kind == "heading" for block in rest)
        if is_plain and first.text[0].isalnum() and first.text[-1] not in ".!?:," and "\n" not in first.text:
            return first.text, rest
    return title or ("" if record.is_row else name_of(Path(record.place))), blocks
