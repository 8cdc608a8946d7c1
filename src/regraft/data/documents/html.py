"""Reads HTML into blocks. Markdown, reStructuredText and EPUB are read by way of HTML too."""

import re
import warnings
from collections.abc import Iterable
from itertools import count

import bs4

from regraft.data.documents.blocks import CONTENTS, NAVIGATION, Document, Kind, footnote, raised, table

# `hidden` is not here, because closed tabs have it.
# Nor is `head`, because lxml may leave a page's text in it if the page has no `body` tag.
_NEVER_TEXT = "script, style, noscript, template, svg, iframe, title, .headerlink, .linenos, .MathJax_Preview, rt"
_FURNITURE = {
    CONTENTS: ".toc, #toc, .toctree-wrapper, div.contents.topic, nav.contents, .list-of-tables, .list-of-figures, "
    ".list-of-examples, .genindextable, .genindex-jumpbox, [role=doc-toc], [role=doc-index]",
    NAVIGATION: "nav, [role=navigation], [role=banner], [role=contentinfo], [role=search], body > header, "
    "body > footer, .nav, .navbar, .navigation, .navheader, .navfooter, .breadcrumb, .breadcrumbs, #nav, #navbar, "
    "#navigation, #menu, #sidebar, #footer, div.footer, .mw-editsection",
}
_NOTE_LINKS = "a[role=doc-noteref], a.footnote-reference, a.footnote-ref, a.footnote, sup > a, a:has(> sup)"
_NOTE_LABELS = ".label, .fn-backref, .footnote-backref, .mw-cite-backlink, [role=doc-backlink], a:has(> sup)"
_HEADINGS = ("h1", "h2", "h3", "h4", "h5", "h6")
_CONTAINERS = {
    *("address", "article", "aside", "blockquote", "body", "caption", "center", "details", "div", "dl", "fieldset"),
    *("figcaption", "figure", "footer", "form", "header", "hr", "legend", "main", "p", "section", "td", "th", "tr"),
}
_STRUCTURE = {*_HEADINGS, "dd", "dt", "li", "ol", "pre", "summary", "table", "ul"}
_ASIDES = {"admonition", "note", "tip", "warning", "caution", "important", "sidebar"}
_MOST_SPANNED = 1000  # Browsers have the same limit on `colspan`.


def parse(markup: str | bytes) -> bs4.BeautifulSoup:
    # BeautifulSoup warns that XHTML is XML, and that a short page looks like a file's name.
    with warnings.catch_warnings(action="ignore"):
        return bs4.BeautifulSoup(markup, "lxml")


def read_page(raw: bytes) -> Document:
    """Reads a web page, without its navigation and tables of contents."""
    page = parse(raw)
    document = Document(" ".join(page.head.title.get_text().split()) if page.head and page.head.title else "")
    _remove(page.select(_NEVER_TEXT))
    mains = page.select("main, [role=main]")
    body = mains[0].extract() if len(mains) == 1 else page
    if body is not page:
        document.drop(NAVIGATION, page.get_text(" "))
    for furniture, selector in _FURNITURE.items():
        for element in body.select(selector):
            # A class such as `nav` may be on an element that wraps the whole page, and that element must stay.
            is_wrapper = element.name in ("html", "body") or element.select_one("article, main")
            if not element.decomposed and (element.name == "nav" or not is_wrapper):
                document.drop(furniture, element.get_text(" "))
                element.decompose()
    _add_tree(document, body)
    return document


def add_html(document: Document, markup: str) -> None:
    """Adds the blocks of HTML that was made from another markup, and so has no navigation."""
    tree = parse(f"<body>{markup}")
    _remove(tree.select(f"{_NEVER_TEXT}, nav.contents"))
    _add_tree(document, tree)


def _remove(elements: Iterable[bs4.Tag]) -> None:
    for element in elements:
        element.extract()


def _add_tree(document: Document, tree: bs4.Tag) -> None:
    _move_footnotes(tree)
    walk = _Walk(document)
    walk.through(tree)
    walk.end_block()


def _move_footnotes(tree: bs4.Tag) -> None:
    """Puts each footnote in the place of its mark, so that it stays under the heading that it belongs to."""
    targets = {element["id"]: element for element in tree.select("[id]")}
    notes: dict[str, str] = {}
    for link in tree.select(_NOTE_LINKS):
        if not (name := str(link.get("href", ""))).startswith("#") or (target := targets.get(name[1:])) is None:
            continue
        if name not in notes:
            note = target.find_next_sibling("dd") if target.name == "dt" else target
            note = note.parent if note and note.name in ("a", "sup") else note
            # A link inside a footnote leads back to the text, which is no footnote.
            if note is None or not _is_after(link, note, tree) or note.find(_HEADINGS):
                continue
            _remove(note.select(_NOTE_LABELS))
            notes[name] = _text_of(note)
            _remove([target, note])
        mark = link.parent if link.parent and link.parent.name == "sup" else link
        mark.replace_with(footnote(notes[name]))
        notes[name] = ""  # A note that is cited twice is given once.


def _is_after(link: bs4.Tag, note: bs4.Tag, tree: bs4.Tag) -> bool:
    """True if both elements are still in `tree`, and `note` starts after `link` and does not contain it."""
    paths = [[element, *element.parents][::-1] for element in (link, note)]
    if paths[0][0] is not tree or paths[1][0] is not tree:
        return False
    for first, second in zip(*paths, strict=False):
        if first is not second:
            return any(sibling is second for sibling in first.next_siblings)
    return False


def _text_of(node: bs4.element.PageElement, *, quoting_code: bool = True) -> str:
    """Returns the text inside a node, with line breaks only where a browser shows them."""
    if not isinstance(node, bs4.Tag):
        return re.sub(r"\s+", " ", str(node)) if type(node) is bs4.element.NavigableString else ""
    if node.name == "br":
        return "\n"
    if node.name == "input":
        is_box = node.get("type") in ("checkbox", "radio") and not node.find_parent(class_=re.compile("tab"))
        return ("☒ " if node.has_attr("checked") else "☐ ") if is_box else ""
    if node.name == "math" and (source := node.find("annotation")):
        return f"${source.get_text().strip()}$"
    if node.name == "select":
        return chosen.get_text() if (chosen := node.select_one("option[selected]")) else ""
    is_code = quoting_code and node.name == "code"
    parts = [_text_of(child, quoting_code=quoting_code and not is_code) for child in node.children]
    text = "".join(parts)
    if node.name == "sup":
        return raised(text)
    if node.name == "msup":
        return "^".join(filter(str.strip, parts))
    if node.name == "mfrac":
        return "/".join(f"({part})" for part in parts if part.strip())
    if node.name == "sub" and text[:1].isdigit() and str(node.previous_element)[-1:].isdigit():
        return f"_{text}"
    if is_code and text.strip():
        return f"`{text}`"
    return f" {text} " if node.name in _CONTAINERS or node.name in _STRUCTURE else text


class _Walk:
    """Goes through a tree in reading order, and adds its blocks to a document."""

    def __init__(self, document: Document) -> None:
        self._document, self._depth = document, 0
        self._text: list[str] = []
        self._marker = ""  # The bullet or number of a list's item whose first text is still to come.

    def end_block(self) -> None:
        if text := "".join(self._text).strip():
            self._add("paragraph", text)
        self._text = []

    def _add(self, kind: Kind, text: str) -> None:
        if self._marker and kind in ("paragraph", "term"):
            self._document.add("item", f"{self._marker} {text}", self._depth - 1)
        else:
            self._document.add(kind, text, self._depth)
        self._marker = ""

    def through(self, parent: bs4.Tag) -> None:
        for node in parent.children:
            if not isinstance(node, bs4.Tag):
                self._text.append(_text_of(node))
            elif node.name in _CONTAINERS or node.name in _STRUCTURE:
                self.end_block()
                self._enter(node)
                self.end_block()
            elif node.find(lambda tag: tag.name in _CONTAINERS or tag.name in _STRUCTURE):
                self.through(node)
            else:
                # Buttons and labels that stand in a row, as tabs do, have no spaces between them in the markup.
                before = node.previous_sibling
                is_tab = node.name in ("button", "label") and isinstance(before, bs4.Tag) and before.name == node.name
                self._text.append(f" | {_text_of(node)}" if is_tab else _text_of(node))

    def _enter(self, tag: bs4.Tag) -> None:
        if tag.name in _HEADINGS:
            text = _text_of(tag, quoting_code=False)
            if self._depth or tag.find_parent(class_=_ASIDES.__contains__):
                self._add("term", text)  # A heading inside a box or a list does not rule the text after that.
            else:
                self._document.add("heading", text, int(tag.name[1]))
        elif tag.name in ("dt", "summary"):
            self._add("term", _text_of(tag))
        elif tag.name == "pre":
            for line_break in tag.find_all("br"):
                line_break.replace_with("\n")
            self._add("code", tag.get_text())
        elif tag.name in ("ul", "ol"):
            self._list(tag)
        elif tag.name == "dd":
            self._inside(tag)
        elif tag.name == "table" and _holds_data(tag):
            if caption := tag.find("caption"):
                self._add("paragraph", _text_of(caption))
            self._add("table", _table(tag))
        else:
            self.through(tag)

    def _list(self, tag: bs4.Tag) -> None:
        number = _number(tag, "start", 1)
        for child in tag.find_all(recursive=False):
            if child.name == "li":
                number = _number(child, "value", number)
                self._marker, number = f"{number}." if tag.name == "ol" else "-", number + 1
            self._inside(child)
        self._marker = ""

    def _inside(self, tag: bs4.Tag) -> None:
        self._depth += 1
        self._list(tag) if tag.name in ("ul", "ol") else self.through(tag)
        self.end_block()
        self._depth -= 1


def _number(tag: bs4.Tag, attribute: str, default: int) -> int:
    return int(value) if re.fullmatch(r"-?[0-9]{1,9}", value := str(tag.get(attribute, "")).strip()) else default


def _holds_data(tag: bs4.Tag) -> bool:
    """False for a table that only lays out a page, a note's box or a listing."""
    is_box = tag.get("role") == "presentation" or str(tag.get("summary")).lower() in _ASIDES
    return not is_box and not tag.find(["table", *_HEADINGS]) and len(tag.find_all("tr", limit=2)) > 1


def _table(tag: bs4.Tag) -> str:
    """Returns a table's text. A merged cell is repeated in each row that it spans, and in each column of a header."""
    carried: dict[int, tuple[str, int]] = {}  # By column: a cell from above, and the number of the row that it ends in.
    rows, header_rows = [], 0
    for number, row in enumerate(tag.find_all("tr")):
        cells = {column: text for column, (text, last) in carried.items() if last >= number}
        own, column = row.find_all(["td", "th"], recursive=False), 0
        is_header = number == header_rows and all(cell.name == "th" for cell in own)
        for cell in own:
            for place in range(min(max(_number(cell, "colspan", 1), 1), _MOST_SPANNED)):
                column = next(free for free in count(column) if free not in cells)
                cells[column] = _text_of(cell) if is_header or not place else ""
                carried[column] = cells[column], number + _number(cell, "rowspan", 1) - 1
        rows.append([cells.get(column, "") for column in range(max(cells, default=-1) + 1)])
        header_rows += is_header
    return table(rows, header_rows if header_rows < len(rows) else 1)
