"""Reads Markdown, MDX and Jupyter notebooks into blocks, as CommonMark does. Plain text is read by its block rules."""

import json
import re
from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from html import escape
from typing import Any

from lxml.html import defs
from markdown_it import MarkdownIt
from markdown_it.token import Token
from mdit_py_plugins.admon import admon_plugin
from mdit_py_plugins.container import container_plugin
from mdit_py_plugins.deflist import deflist_plugin
from mdit_py_plugins.dollarmath import dollarmath_plugin
from mdit_py_plugins.footnote import footnote_plugin

from regraft.data.documents.blocks import Document, without_controls
from regraft.data.documents.html import add_html

# YAML between `---` lines, or TOML between `+++` lines. It must start with a key, or the `---` is only a ruler.
_FRONT_MATTER = re.compile(
    r"\s*(---|\+\+\+) *\n((?:\s*#.*\n)*\s*(?:[\w\"-]+ *[:=]|\[)(?s:.*?))\n(?:\1|\.\.\.) *(?:\n|$)"
)
_TITLE_KEY = re.compile(r"^title *[:=] *(['\"]?)(.+?)\1 *$", re.MULTILINE)
_TAG = re.compile(r"</?([A-Za-z][\w.-]*)")
_HTML_ELEMENTS = {*defs.tags, "details", "summary", "main", "picture", "source", "mark"}
_HEADING_ID = re.compile(r"\s*\{:? *#[^}]*\}$")
_MDX_ONLY = re.compile(r"(?:import\s.*\bfrom\s|import\s+['\"]|export\s+(?:const|default|function|let|\{))", re.DOTALL)
_MDX_COMMENT = re.compile(r"\{/\*.*?\*/\}", re.DOTALL)
_COMPONENT = re.compile(r"</?[A-Z][\w.]*(?:\{(?:[^{}]|\{[^{}]*\})*\}|\"[^\"]*\"|'[^']*'|[^<>{}\"'])*>")
_COMPONENT_LABEL = re.compile(r"\b(?:label|title)=\"([^\"]*)\"")
_MOST_HELD = 1 << 22  # A single block that has more characters than this is cut.
_MOST_OUTPUT = 2000  # A notebook cell's output that has more characters than this is a log, and is left out.


@cache
def _parser(flavour: str) -> MarkdownIt:
    parser = MarkdownIt("commonmark").enable(["table", "strikethrough"])
    if flavour == "text":  # What would be emphasis, a link, a tag or indented code stays as it was typed.
        return parser.disable(["inline", "text_join", "code", "html_block", "reference", "blockquote"])
    parser.use(admon_plugin).use(deflist_plugin).use(footnote_plugin, inline=False)
    parser.use(dollarmath_plugin, allow_space=False, allow_digits=False, renderer=lambda math, _: escape(f"${math}$"))
    parser.use(container_plugin, "box", validate=lambda *_: True)
    return parser.disable("code") if flavour == "mdx" else parser


def read_markdown(pieces: Iterable[str], flavour: str = "markdown") -> Iterator[Document]:
    """Reads a text of the flavour `markdown`, `mdx` or `text`, a piece at a time, so that memory stays flat.

    Yields a document for each piece. The first one has the title from the front matter.
    """
    parser, remaining = _parser(flavour), iter(pieces)
    text, document = next(remaining, "").lstrip("\ufeff").replace("\r\n", "\n"), Document()
    if matter := _FRONT_MATTER.match(text):
        text, document.title = text[matter.end() :], key[2] if (key := _TITLE_KEY.search(matter[2])) else ""
    for following in remaining:
        # The last block may go on in the next piece, so it is read with that piece.
        starts = [token.map[0] for token in parser.parse(text) if token.map and not token.level]
        lines = text.split("\n")
        cut = starts[-1] if starts and len(text) < _MOST_HELD else len(lines)
        _add(document, "\n".join(lines[:cut]), flavour)
        yield document
        text, document = "\n".join(lines[cut:]) + following, Document()
    _add(document, text, flavour)
    yield document


def _add(document: Document, text: str, flavour: str) -> None:
    parser, references, text = _parser(flavour), dict[str, Any](), without_controls(text)
    tokens = parser.parse(_without_jsx(text) if flavour == "mdx" else text, references)
    for before, token in zip([None, *tokens], tokens, strict=False):
        if token.type == "inline" and flavour == "text":
            token.children = [Token("html_inline", "", 0, content=escape(token.content).replace("\n", "<br>"))]
        elif before and before.type == "heading_open" and token.children:
            token.children[-1].content = _HEADING_ID.sub("", token.children[-1].content)
        if flavour != "text":
            _keep_placeholders([token, *(token.children or ())])
    add_html(document, parser.renderer.render(tokens, parser.options, references))


def _keep_placeholders(tokens: Sequence[Token]) -> None:
    """Turns a tag that HTML does not have, such as the `<name>` of a usage line, back into text."""
    for token in tokens:
        if token.type == "html_inline" and (tag := _TAG.match(token.content)) and tag[1].lower() not in _HTML_ELEMENTS:
            token.type = "text"


def _without_jsx(text: str) -> str:
    """Returns MDX as Markdown: without its imports, comments and components' tags, but with what those enclose."""

    def label(component: re.Match[str]) -> str:
        return f"\n\n{named[1]}:\n\n" if (named := _COMPONENT_LABEL.search(component[0])) else ""

    parts = re.split(r"(?ms)(^ *(?:```|~~~).*?^ *(?:```+|~~~+) *$|`[^`\n]+`)", text)
    for place in range(0, len(parts), 2):  # The other parts are code.
        paragraphs = (part for part in parts[place].split("\n\n") if not _MDX_ONLY.match(part.lstrip("\n")))
        parts[place] = _COMPONENT.sub(label, _MDX_COMMENT.sub("", "\n\n".join(paragraphs)))
    return "".join(parts)


def read_notebook(raw: bytes) -> Document:
    """Reads a Jupyter notebook: its text, its code, and those outputs of the code that are short texts."""
    document = Document()
    for cell in json.loads(raw)["cells"]:
        source = "".join(cell["source"])
        if cell["cell_type"] != "code":
            _add(document, source, "markdown")
            continue
        document.add("code", source)
        for output in cell.get("outputs", ()):
            data = output.get("data", {})
            text = "".join(output.get("text") or data.get("text/plain", ""))
            if len(text) > _MOST_OUTPUT or any(kind.startswith("image/") for kind in data):
                document.drop("long outputs and pictures", text)
            elif text.strip():
                document.add("paragraph", "Output:")
                document.add("code", text)
    return document
