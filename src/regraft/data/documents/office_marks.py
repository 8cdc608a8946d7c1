"""Writes into an Office file's text what docling would lose of it, and removes Word's table of contents.

docling drops the superscripts in tables, headings and slides, the places of footnotes, and Word's older tick boxes.
"""

import io
import re
import zipfile
from itertools import chain
from typing import Any

from lxml import etree

from regraft.data.documents.blocks import CONTENTS, Document, footnote, raised

_PARTS = re.compile(r"word/(document\d*|footnotes|endnotes)\.xml|ppt/slides/[^/]+\.xml|xl/sharedStrings\.xml")
_OFF = ("0", "false", "off")


def with_marks(archive: zipfile.ZipFile, document: Document) -> bytes:
    """Returns a copy of the file with the marks of `raised` and `footnote` in its text."""
    parser, copy = etree.XMLParser(resolve_entities=False, huge_tree=True), io.BytesIO()
    trees = {
        name: etree.fromstring(archive.read(name), parser) for name in archive.namelist() if _PARTS.fullmatch(name)
    }
    for tree in trees.values():
        _mark_superscripts(tree)
    notes = {
        (etree.QName(note).localname, _value(note, "id")): _text_of(note)
        for tree in trees.values()
        for note in tree.iter("{*}footnote", "{*}endnote")
    }
    for tree in trees.values():
        for mark in list(tree.iter("{*}footnoteReference", "{*}endnoteReference")):
            kind = etree.QName(mark).localname.removesuffix("Reference")
            _replace(mark, footnote(notes.get((kind, _value(mark, "id")), "")))
        for box in list(tree.iter("{*}checkBox")):
            state = next(chain(box.iter("{*}checked"), box.iter("{*}default")), None)
            _replace(box.getparent().getparent(), "☐" if state is None or _value(state, "val") in _OFF else "☒")
        _drop_contents(tree, document)
    with zipfile.ZipFile(copy, "w") as written:
        for name in archive.namelist():
            written.writestr(name, etree.tostring(trees[name]) if name in trees else archive.read(name))
    return copy.getvalue()


def _mark_superscripts(tree: Any) -> None:
    for properties in tree.iter("{*}rPr"):
        alignment = properties.find("{*}vertAlign")
        is_raised = alignment is not None and _value(alignment, "val") == "superscript"
        if is_raised or re.fullmatch(r"[1-9][\d.]*%?", properties.get("baseline", "")):
            for text in properties.getparent().findall("{*}t"):
                text.text = raised(text.text or "")
            properties.attrib.pop("baseline", None)
            if is_raised:
                properties.remove(alignment)


def _drop_contents(tree: Any, document: Document) -> None:
    for style in list(tree.iter("{*}pStyle")):
        paragraph = style.getparent().getparent()
        if re.fullmatch(r"(?i)TOC(\d|Heading)|TableofFigures", _value(style, "val")) and len(paragraph):
            document.drop(CONTENTS, " ".join(text.text or "" for text in paragraph.iter("{*}t")))
            paragraph.clear()


def _replace(element: Any, text: str) -> None:
    """Replaces an element of a Word run by text, and takes the run's format away, which may be a superscript's."""
    run, namespace = element.getparent(), etree.QName(element).namespace
    run.replace(element, plain := etree.Element(f"{{{namespace}}}t"))
    plain.text = text
    for properties in run.findall("{*}rPr"):
        if properties.find("{*}vanish") is None:
            run.remove(properties)


def _value(element: Any, attribute: str) -> str:
    return next((str(value) for name, value in element.items() if etree.QName(name).localname == attribute), "")


def _text_of(element: Any) -> str:
    paragraphs = element.iter("{*}p")
    return " ".join("".join(text.text or "" for text in paragraph.iter("{*}t")) for paragraph in paragraphs)
