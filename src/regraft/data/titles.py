"""Names a passage's place: the collection that its file belongs to, the document's title, and the headings above it."""

import re
from collections.abc import Iterable
from functools import lru_cache
from html import unescape
from pathlib import Path

from regraft.core.settings import COMPRESSIONS
from regraft.data.streams import open_text
from regraft.data.wording import holds, words

_LONGEST_NAME = 160
_READ_FOR_A_NAME = 20_000  # A name is looked for in this many characters at the start of a file.
# A folder with one of these names holds the manual of the project around it.
_MANUAL = re.compile(r"(?i)docs?|documentation|manual|guide|wiki|source|src|content|pages|html|_?build|site|[a-z]{2}")
# A folder or a first page with one of these names says nothing about its subject.
_ANYTHING = re.compile(
    r"(?i)(my[ _-]?)?(data(sets?)?|corpus|documents?|files|texts?|notes|manuals|books|papers|pdfs?|md|markdown|man\d?"
    r"|train(ing)?|valid(ation)?|test|dev|input|raw|downloads|desktop|te?mp\w*|work(space)?|share|home|index|intro(duction)?"
    r"|overview|welcome|about|(table of )?contents|getting started|documentation|docs)|[\W\d]*"
)
# Where a manual states its name: a file in its folder or above, and a pattern whose last group is the name.
_NAMED_IN = (
    ("mkdocs.yml", r"^site_name: *(['\"]?)(.+?)\1 *$"),
    ("../mkdocs.yml", r"^site_name: *(['\"]?)(.+?)\1 *$"),
    ("conf.py", r"^project *= *u?(['\"])(.+?)\1"),
    ("../book.toml", r"^title *= *(['\"])(.+?)\1"),
    ("index.html", r"(?is)<title>\s*(.+?)\s*</title>"),
    ("index.md", r"(?i)^(?:title: *['\"]?|# +|<h1[^>]*>\s*)([\w ,.+-]+)"),
    ("README.md", r"(?i)^(?:title: *['\"]?|# +|<h1[^>]*>\s*)([\w ,.+-]+)"),
)


def title_from(names: Iterable[str]) -> str:
    """Joins the names of a collection, a document and its headings. A name that another one holds is left out."""
    kept: list[str] = []
    for name in (" ".join(name.split())[:_LONGEST_NAME].rstrip(" :") for name in names):
        if kept and holds(words(name), words(kept[-1])) and len(kept) == 1:
            kept[-1] = name
        elif name and not (kept and words(name) == words(kept[-1])[: len(words(name))]):
            kept.append(name)
    return ": ".join(kept)


def name_of(path: Path) -> str:
    """Returns a file's name as a title: without its suffixes, and with spaces between its words."""
    return re.sub(r"[_-]+", " ", Path(path.stem if path.suffix.lower() in COMPRESSIONS else path.name).stem)


def collection_of(file: Path, source: Path) -> str:
    """Returns the name of the manual or folder that a file of a source belongs to, or an empty string.

    The outermost folder of the source that has a name decides. A source that is one file has a name only in a manual.
    """
    top = next(folder for folder in (source, *source.parents) if folder.is_dir())
    if source == file:
        top = next((folder for folder in file.parents[:2] if _MANUAL.fullmatch(folder.name)), file)
    folders = [folder for folder in reversed(file.parents) if folder.is_relative_to(top)]
    return next(filter(None, map(_name_of_folder, folders)), "")


@lru_cache(256)
def _name_of_folder(folder: Path) -> str:
    is_manual = _MANUAL.fullmatch(folder.name)
    if _ANYTHING.fullmatch(folder.name) and not is_manual and not (folder / "index.html").is_file():
        return ""
    for file, pattern in _NAMED_IN:
        if (folder / file).is_file() and (is_manual or not file.startswith("..")):
            with open_text(folder / file) as opened:
                found = re.search(pattern, opened.read(_READ_FOR_A_NAME), re.MULTILINE)
            if found and not _ANYTHING.fullmatch(name := unescape(found.groups()[-1].strip())):
                return name.encode(errors="replace").decode()
    # The name of a home folder is a person's, and must not be trained on.
    if folder == Path.home() or folder.parent.name in ("home", "Users") or len(folder.parts) <= 2:
        return ""
    if is_manual:
        return _name_of_folder(folder.parent)
    return "" if _ANYTHING.fullmatch(folder.name) else folder.name.replace("_", " ").encode(errors="replace").decode()
