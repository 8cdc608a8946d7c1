"""Picks the reader for a file that must be converted, and keeps the limits on size. It runs in a child process."""

import io
import zipfile
from pathlib import Path

from regraft.core.formatting import size_text
from regraft.data.documents.blocks import Block, Document, UnreadableError
from regraft.data.documents.epub import read_epub
from regraft.data.documents.html import read_page
from regraft.data.documents.limits import ARCHIVES, MOST_UNPACKED_BYTES, MOST_UNPACKED_MARKUP_BYTES, most_bytes
from regraft.data.documents.manual_pages import read_manual_page
from regraft.data.documents.markdown import read_markdown, read_notebook
from regraft.data.streams import OTHER_ENCODING, first_bad_character, kind_of, open_bytes, open_text

_COMPOUND_FILE = b"\xd0\xcf\x11\xe0"  # The first bytes of an encrypted Office file, or of one in the old formats.


def convert(path: Path, encoding: str | None) -> Document:
    """Returns a file's document, which starts with its title as a heading. Raises UnreadableError on failure."""
    kind = kind_of(path)
    try:
        with open_bytes(path) as file:
            raw = file.read(most_bytes(path) + 1)
        if len(raw) > most_bytes(path):
            raise UnreadableError(f"unpacks to more than the limit of {size_text(most_bytes(path))}. Split it")
        document = _read_archive(raw, kind) if kind in ARCHIVES else _read(path, raw, encoding)
    except (UnreadableError, MemoryError, ImportError):
        raise
    except Exception as error:  # Each library, and each decompressor, fails in its own way.
        if isinstance(error, OSError) and error.errno:
            raise
        raise UnreadableError(f"is broken, or is not a {kind} file ({error}). Copy or save it again") from None
    if not document.blocks:
        raise UnreadableError("; and it ".join(["holds no text", *document.notes]))
    document.title = " ".join(document.title.encode(errors="replace").decode().split())
    first = document.blocks[0]
    if document.title and (first.kind, first.level) != ("heading", 1) and first.text != document.title:
        document.blocks.insert(0, Block("heading", document.title, 1, first.page))
    return document


def _read(path: Path, raw: bytes, encoding: str | None) -> Document:
    if (kind := kind_of(path)) == ".pdf":
        from regraft.data.documents.pdf.reading import read_pdf

        return read_pdf(raw)
    if kind == ".ipynb":
        return read_notebook(raw)
    if kind not in (".man", ".mdx"):
        return read_page(raw)
    with open_text(path, encoding) as file:
        if first_bad_character(text := file.read()) is not None:
            raise UnreadableError(OTHER_ENCODING)
    return read_manual_page(text) if kind == ".man" else next(read_markdown([text], "mdx"))


def _read_archive(raw: bytes, kind: str) -> Document:
    if raw.startswith(_COMPOUND_FILE):
        raise UnreadableError(f"is encrypted, or is in an old format. Save it as {kind}, without a password")
    with zipfile.ZipFile(io.BytesIO(raw)) as archive:
        sizes = {member.filename: member.file_size for member in archive.infolist()}
        markup = sum(size for name, size in sizes.items() if name.endswith(("xml", "html", "htm")))
        for size, limit in ((markup, MOST_UNPACKED_MARKUP_BYTES), (sum(sizes.values()), MOST_UNPACKED_BYTES)):
            if size > limit:
                raise UnreadableError(f"unpacks to more than the limit of {size_text(limit)}. Split it")
        if kind == ".epub":
            return read_epub(archive)
        from regraft.data.documents.office import read_office  # docling takes seconds to import.

        return read_office(archive, kind)
