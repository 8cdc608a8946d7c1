"""Reads reStructuredText into blocks with docutils, and keeps the text of the markup that only Sphinx knows."""

import re
from collections.abc import Sequence
from typing import Any

from docutils import nodes
from docutils.core import publish_parts
from docutils.parsers.rst import Directive, directives, languages, roles

from regraft.data.documents.blocks import Document
from regraft.data.documents.html import add_html

_SETTINGS = {
    "file_insertion_enabled": False,  # Otherwise a document could put any file of this machine into the data.
    "raw_enabled": False,
    "_disable_config": True,
    "report_level": 5,
    "halt_level": 5,
    "syntax_highlight": "none",
    "doctitle_xform": False,
    "docinfo_xform": False,
    "initial_header_level": 1,
    "math_output": "latex",
    "embed_stylesheet": False,
    "line_length_limit": 1 << 24,
}
_CODE = ("code", "code-block", "sourcecode", "doctest", "testcode", "testoutput", "productionlist")
_NO_TEXT = ("toctree", "index", "highlight", "currentmodule", "module", "literalinclude", "tabularcolumns", "testsetup")
_NAMED = {"versionadded": "New in version", "versionchanged": "Changed in version", "deprecated": "Deprecated since"}


class _SphinxDirective(Directive):
    """Stands in for any of Sphinx's directives. Its first line becomes a term, which the rest of it describes."""

    has_content = True

    def run(self) -> Sequence[nodes.Node]:
        if self.name in _NO_TEXT or self.name.startswith("auto"):
            return []
        argument = self.block_text.split("\n")[0].partition("::")[2].strip()
        content = self.content[1:] if argument else self.content
        while content and re.match(r":[\w-]+:( |$)", content[0]):  # These are the directive's options.
            content = content[1:]
        if self.name in _CODE:
            return [nodes.literal_block(text="\n".join(content))]
        self.state.nested_parse(content, self.content_offset, described := nodes.definition())
        term = nodes.term("", "", *self.state.inline_text(f"{_NAMED.get(self.name, '')} {argument}", self.lineno)[0])
        return [nodes.definition_list("", nodes.definition_list_item("", term, described))]


def _sphinx_role(name: str, raw: str, text: str, *_: Any, **__: Any) -> tuple[list[nodes.Node], list[Any]]:
    """Stands in for any of Sphinx's roles, and gives its words without the target of its link."""
    return [nodes.Text(re.sub(r"\s*<[^<>]*>$|^[~!]", "", text) or text)], []


def read_rst(text: str) -> Document:
    english: Any = languages.get_language("en")
    for name in {*re.findall(r"^\s*\.\. (?:\|.*\| )?([\w:.+-]+?) ?::", text, re.MULTILINE)}:
        # docutils has a `class` of its own, and its `code` refuses Sphinx's options.
        if name.lower() not in english.directives or name in ("class", *_CODE):
            directives.register_directive(name.lower(), _SphinxDirective)
    for name in {*re.findall(r":([\w:.+-]+):`", text)}:
        if name.lower() not in english.roles:
            roles.register_local_role(name, _sphinx_role)  # type: ignore[arg-type]
    document = Document()
    add_html(document, publish_parts(text, writer="html5", settings_overrides=_SETTINGS)["body"])
    return document
