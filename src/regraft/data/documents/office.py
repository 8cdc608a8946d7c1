"""Reads Word, PowerPoint, Excel and OpenDocument files into blocks, with docling. Needs the `documents` extra."""

import io
import logging
import zipfile
from collections.abc import Iterator
from functools import cache
from typing import Any

from docling.datamodel.base_models import DocumentStream
from docling.document_converter import DocumentConverter
from docling_core.types.doc import ContentLayer, GroupItem, InlineGroup, ListGroup, ListItem, Script, TableItem

from regraft.data.documents.blocks import CONTENTS, HEADS, Document, Kind, raised, table
from regraft.data.documents.office_marks import with_marks

_SHOWN = (ContentLayer.BODY, ContentLayer.NOTES)  # The notes are a slide's speaker notes, and comments.
_BOXES = {"checkbox_selected": "☒ ", "checkbox_unselected": "☐ "}


@cache
def _converter() -> Any:
    for name in ("docling", "docling_core"):  # They log each failure that they also raise.
        logging.getLogger(name).setLevel(logging.CRITICAL)
    return DocumentConverter()


def read_office(archive: zipfile.ZipFile, kind: str) -> Document:
    document = Document()
    stream = DocumentStream(name=f"document{kind}", stream=io.BytesIO(with_marks(archive, document)))
    tree = _converter().convert(stream).document
    _Walk(document, tree, has_pages=kind in (".pptx", ".odp")).through(tree.body, 0)
    for item in tree.texts:
        if item.content_layer == ContentLayer.FURNITURE and item.label != "footnote":
            document.drop(HEADS, item.text)
    return document


class _Walk:
    """Goes through docling's tree of items in reading order, and adds their blocks to a document."""

    def __init__(self, document: Document, tree: Any, *, has_pages: bool) -> None:
        self._document, self._tree, self._has_pages = document, tree, has_pages
        self._page: int | None = None

    def _children(self, parent: Any) -> Iterator[Any]:
        children = (child.resolve(self._tree) for child in parent.children)
        return (child for child in children if child.content_layer in _SHOWN and not self._is_comment(child))

    @staticmethod
    def _is_comment(item: Any) -> bool:
        """True for a reviewer's comment, which is no part of the text."""
        return isinstance(item, GroupItem) and item.label == "comment_section"

    def through(self, parent: Any, depth: int) -> None:
        for place, item in enumerate(self._children(parent), 1):
            if self._has_pages and getattr(item, "prov", None):
                self._page = item.prov[0].page_no
            if isinstance(item, TableItem):
                self._add_table(item, depth)
            elif isinstance(item, InlineGroup):
                self._add("paragraph", self._text_of(item), depth)
            elif isinstance(item, ListItem):
                self._add_item(item, place, depth)
            elif isinstance(item, GroupItem):
                self._enter_group(item, depth + isinstance(parent, ListGroup))
            else:
                self._add_text(item, depth)

    def _enter_group(self, group: Any, depth: int) -> None:
        if group.label == "sheet":
            self._add("heading", group.name.removeprefix("sheet: "), 1)
        elif self._has_pages and group.name.startswith("slide"):
            self._page = int(group.name.rpartition("-")[2]) + 1
            # A slide with no title of its own must not stand under the title of the slide before it.
            if not any(item.label == "title" for item in self._children(group)):
                self._add("heading", f"Slide {self._page}", 1)
        self.through(group, depth)

    def _add_item(self, item: Any, place: int, depth: int) -> None:
        marker = (item.marker or f"{place}.") if item.enumerated else "-"
        inline = [child for child in self._children(item) if isinstance(child, InlineGroup)][: not item.text]
        self._add("item", f"{marker} {''.join(map(self._text_of, [item, *inline]))}", depth)
        item.children = item.children[len(inline) :]
        self.through(item, depth + 1)

    def _add_text(self, item: Any, depth: int) -> None:
        text = self._text_of(item)
        if item.label in ("title", "section_header") and not text:  # Its text is in a group of differing formats.
            text = "".join(map(self._text_of, list(self._children(item))[:1]))
            item.children = item.children[1:]
        is_first_title = item.label == "title" and not self._document.title and not self._document.blocks
        if is_first_title:
            self._document.title = " ".join(text.split())
        if item.label in ("title", "section_header"):
            self._add("heading", text, 1 if item.label == "title" else item.level + self._has_pages)
        elif item.label == "code":
            self._add("code", item.text, depth)
        elif item.label == "document_index":
            self._document.drop(CONTENTS, text)
        else:
            self._add("paragraph", text, depth)
        self.through(item, depth)

    def _add_table(self, item: Any, depth: int) -> None:
        """Adds a table. A merged cell is repeated in each row that it spans, and in each column of the header."""
        for caption in item.captions:
            self._add("paragraph", caption.resolve(self._tree).text, depth)
        grid = [row for row in item.data.grid if row]
        if len(grid) == 1 or item.data.num_cols == 1:  # Such a table is a box around text, or a sheet's lone cells.
            for row in grid:
                self._add("paragraph", " | ".join(dict.fromkeys(filter(None, map(self._cell_text, row)))), depth)
            return
        while len(grid) > 2 and grid[0][0].col_span == len(grid[0]):  # A title over the whole table is no header.
            self._add("paragraph", self._cell_text(grid.pop(0)[0]), depth)
        header_rows = min(max((cell.row_span for row in grid[:1] for cell in row), default=1), len(grid) - 1)
        rows = [
            [
                self._cell_text(cell) if number < header_rows or column == cell.start_col_offset_idx else ""
                for column, cell in enumerate(row)
            ]
            for number, row in enumerate(grid)
        ]
        self._add("table", table(rows, header_rows), depth)

    def _cell_text(self, cell: Any) -> str:
        return self._all_text(cell.ref.resolve(self._tree)) if getattr(cell, "ref", None) else str(cell.text)

    def _all_text(self, item: Any) -> str:
        if isinstance(item, TableItem):
            return "; ".join(", ".join(map(self._cell_text, row)) for row in item.data.grid)
        inner = () if isinstance(item, InlineGroup) else map(self._all_text, self._children(item))
        return " ".join([self._text_of(item), *inner])

    def _text_of(self, item: Any) -> str:
        if isinstance(item, InlineGroup):
            parts = list(self._children(item))
            # Every part of a paragraph that has a tick box has the box's label.
            box = _BOXES.get(parts[0].label, "") if parts else ""
            return box + "".join(self._text_of(part).removeprefix(box) for part in parts)
        text = str(getattr(item, "text", ""))
        if item.label == "formula" and text:
            return f"${text}$"
        is_raised = getattr(item, "formatting", None) and item.formatting.script == Script.SUPER
        return _BOXES.get(item.label, "") + (raised(text) if is_raised else text)

    def _add(self, kind: Kind, text: str, level: int) -> None:
        self._document.add(kind, text, level, self._page)
