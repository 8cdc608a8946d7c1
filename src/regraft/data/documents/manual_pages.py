"""Reads a man page into blocks. groff puts each paragraph on one line, and the indents then give the structure."""

import re
import subprocess
import tempfile
import textwrap
from itertools import takewhile

from regraft.data.documents.blocks import HEADS, Document, UnreadableError, table

PROGRAM = "groff"
_SECONDS = 30
_MOST_OUTPUT = 50_000_000
_WIDTH = 10_000
_OPTIONS = ("-Kutf8", "-t", "-mandoc", "-Tutf8", "-P-cbou", f"-rLL={_WIDTH}n", "-rHY=0", "-Ww")
# This removes the requests that would read other files of this machine. It follows the line that loads the macros.
_NO_OTHER_FILES = ".rm so soquiet mso msoquiet cf trf nx rd"
HEADER = re.compile(r"(\S*)(\(\w*\)) .*\1\2")
_BULLET = re.compile(r"([•·*o+-]|\(?\d+[.)]) +(?=\S)")
_SHORT_TERM = re.compile(r"(\S+(?: \S+){0,2})(?<![.:]) {2,}(?=\S)")  # Its description starts on the same line.
_RULE = re.compile(r"[ ─-╿]*─[ ─-╿]*")
_SENTENCES = re.compile(r"^ *\S+(?: \S+){3,}[.:)]  \S")  # groff puts two spaces after a sentence, too.
_LEAST_TEXT_INDENT = 4  # Headings have no indent, and subheadings have three spaces.
_LONGEST_TERM = 160


def read_manual_page(text: str) -> Document:
    if not (start := re.search(r"^[.'] *(TH|Dd)\b", text, re.MULTILINE)):
        alias = re.search(r"^\.so (.+)", text, re.MULTILINE)
        raise UnreadableError(
            f"is only another name for {alias[1]}" if alias else "is no man page. If it is text, end its name with .txt"
        )
    return read_laid_out(_laid_out(f".{start[1]}\n{_NO_OTHER_FILES}\n{text}"))


def read_laid_out(laid_out: list[str]) -> Document:
    """Reads a man page from its header to its footer, where each paragraph is one line."""
    document, lines, name, section = Document(), [], "", ""
    for number, line in enumerate(laid_out, 1):
        if header := HEADER.fullmatch(line):
            name, section = header.groups()
        if header or number == len(laid_out) or (len(line) == _WIDTH and line.endswith(")")):
            document.drop(HEADS, line)
        else:
            lines.append(line)
    # By custom the header has the name in capitals. The first section has it as it is typed.
    typed = re.search(rf"(?im)^ +(?:.*, )?({re.escape(name)})\b", "\n".join(lines[:20]))
    document.title = f"{typed[1] if typed else name}{section}"
    _Reader(document, lines).read()
    return document


def _laid_out(source: str) -> list[str]:
    with tempfile.TemporaryFile() as output:
        try:
            command = [PROGRAM, *_OPTIONS]
            subprocess.run(command, input=source.encode(), stdout=output, stderr=subprocess.DEVNULL, timeout=_SECONDS)
        except subprocess.TimeoutExpired:
            raise UnreadableError(f"is not laid out by {PROGRAM} within {_SECONDS} seconds. Split it") from None
        output.seek(0)
        text = output.read(_MOST_OUTPUT).decode(errors="replace")
    return lines_of(text)


def lines_of(output: str) -> list[str]:
    """Returns the lines of groff's output, with plain hyphens."""
    return [line.rstrip() for line in output.rstrip().translate(str.maketrans("\u2010\u2212", "--")).split("\n")]


def indentation(line: str) -> int:
    return len(line) - len(line.lstrip())


def _is_prose(line: str) -> bool:
    return len(line.strip()) > _LONGEST_TERM or (line.endswith((".", ":")) and " " in line.strip())


class _Reader:
    """Goes through the lines that groff has laid out, and adds their blocks to a document."""

    def __init__(self, document: Document, lines: list[str]) -> None:
        self._document, self._ahead = document, lines[::-1]  # The next line is the last.
        self._outer: list[int] = []  # The indents of the terms and items that the next line may be inside.

    def read(self) -> None:
        while self._ahead:
            if not (line := self._ahead[-1]):
                self._ahead.pop()
                continue
            indent, text = indentation(line), line.strip()
            self._outer = [outer for outer in self._outer if outer < indent]
            together = list(takewhile(bool, reversed(self._ahead)))
            if indent >= _LEAST_TEXT_INDENT and any(map(_RULE.fullmatch, together[:2])):
                self._document.add("table", table(self._take_table(indent)), len(self._outer))
                continue
            self._ahead.pop()
            if indent < _LEAST_TEXT_INDENT:
                self._document.add("heading", text, 2 if indent else 1)
            else:
                self._add_text(indent, text, together[1:])

    def _add_text(self, indent: int, text: str, below: list[str]) -> None:
        """Adds the block that starts with `text`. `below` are the lines after it, up to the next empty one."""
        add, depth = self._document.add, len(self._outer)
        following = next(filter(None, reversed(self._ahead)), "")
        is_described = indentation(following) > indent + 2 and (below or text.startswith("-"))
        if bullet := _BULLET.match(text):
            add("item", f"{bullet[1] if len(bullet[1]) > 1 else '-'} {text[bullet.end() :]}", depth)
        elif (term := _SHORT_TERM.match(text)) and (not below or _is_prose(text)):
            add("term", term[1], depth)
            add("paragraph", text[term.end() :], depth + 1)
        elif is_described and not _is_prose(text) and (len(below) <= 1 or _is_prose(below[0])):
            add("term", text, depth)
        elif below and not _is_prose(text) and not any(len(line.strip()) > _LONGEST_TERM for line in below):
            code = list(takewhile(lambda line: indentation(line) >= indent, below))
            del self._ahead[len(self._ahead) - len(code) :]
            add("code", textwrap.dedent("\n".join([" " * indent + text, *code])), depth)
            return
        else:
            add("paragraph", text, depth)
            return
        self._outer.append(indent)

    def _take_table(self, indent: int) -> list[list[str]]:
        """Takes the lines of a table, up to the next line that has no columns, and returns its rows."""
        rows: list[list[str]] = []
        while self._ahead:
            line = self._ahead[-1]
            cells = line.strip()[1:-1].split("│") if "│" in line else re.split(r" {2,}", line.strip())
            if not line or _RULE.fullmatch(line):
                pass
            elif not rows:
                rows.append(cells)
            elif indentation(line) > indent + len(rows[0][0]):  # The line goes on with the last cell of the row above.
                rows[-1][-1] += f" {line.strip()}"
            elif len(cells) < 2 or _SENTENCES.search(line):
                break
            else:
                rows.append([*cells[:-1], *[""] * (len(rows[0]) - len(cells)), cells[-1]])
            self._ahead.pop()
        return rows
