"""Converts a PDF, a Word file or a web page to text. Needs the `documents` extra, and runs in a child process."""

import io
import re
import warnings
import zipfile
from pathlib import Path

import bs4
import mammoth
import markdownify
import pypdfium2

from regraft.core.formatting import counted, few, size_text
from regraft.data.streams import kind_of, open_bytes

MOST_BYTES = {".pdf": 500_000_000, ".docx": 500_000_000}
MOST_MARKUP_BYTES = 50_000_000

_NEVER_TEXT = "script, style, noscript, template, svg, iframe, button, select, head, [hidden], [aria-hidden=true]"
_NAVIGATION = (
    "nav, [role=navigation], [role=banner], [role=contentinfo], [role=search], body > header, body > footer, "
    ".nav, .navbar, .navigation, .navheader, .navfooter, .breadcrumb, .breadcrumbs, .headerlink, .toc, #toc, "
    "#nav, #navbar, #navigation, #menu, #sidebar, #footer, div.footer"
)
_COMPOUND_FILE = b"\xd0\xcf\x11\xe0"  # The first bytes of an encrypted .docx, or of a .doc.
# PDFium puts this mark where it has removed the hyphen from a word that was split over two lines.
_BROKEN_WORD = re.compile("[\x02\ufffe]")


class UnreadableError(Exception):
    """A file cannot be converted. The message gives the cause and the fix, and is shown after the file's name."""


def convert(path: Path) -> tuple[str, str | None]:
    """Returns a document's text, and a note about any part of the document that is left out."""
    kind = kind_of(path)
    limit = MOST_BYTES.get(kind, MOST_MARKUP_BYTES)
    try:
        with open_bytes(path) as file:
            raw = b"" if path.stat().st_size > limit else file.read(limit + 1)
        if max(len(raw), path.stat().st_size) > limit:
            raise UnreadableError(f"is larger than the limit of {size_text(limit)}. Split it")
        text, note = _pdf(raw) if kind == ".pdf" else (_docx(raw) if kind == ".docx" else _html(raw), None)
    except (UnreadableError, MemoryError):
        raise
    except Exception as error:  # Each library, and each decompressor, fails in its own way.
        if isinstance(error, OSError) and error.errno:
            raise
        raise UnreadableError(f"is broken, or is not a {kind} file ({error}). Copy or save it again") from None
    if not text.strip():
        raise UnreadableError("holds no text")
    return text.encode(errors="replace").decode(), note


def _pdf(raw: bytes) -> tuple[str, str | None]:
    try:
        document = pypdfium2.PdfDocument(raw)
    except pypdfium2.PdfiumError as error:
        if error.err_code in (pypdfium2.raw.FPDF_ERR_PASSWORD, pypdfium2.raw.FPDF_ERR_SECURITY):
            raise UnreadableError("is encrypted. Save a copy without the password") from None
        raise
    pages, scanned = [], []
    with document:
        for number, page in enumerate(document, 1):
            pages.append(text := page.get_textpage().get_text_bounded().replace("\r\n", "\n").strip())
            if not text and any(page.get_objects(filter=[pypdfium2.raw.FPDF_PAGEOBJ_IMAGE])):
                scanned.append(str(number))
            page.close()
    fix = "Give the file a text layer with an OCR tool, such as ocrmypdf"
    if not any(pages):
        raise UnreadableError(f"has no text layer, so it may be a scan. {fix}")
    note = f"has {counted(len(scanned), 'page')} with only a picture, perhaps scanned: {few(scanned, 5)}. {fix}"
    return _BROKEN_WORD.sub("", "\n\n".join(filter(None, pages))), note if scanned else None


def _docx(raw: bytes) -> str:
    if raw.startswith(_COMPOUND_FILE):
        raise UnreadableError("is encrypted, or is an old .doc. Save it as .docx, without a password")
    with zipfile.ZipFile(io.BytesIO(raw)) as archive:
        if (
            sum(member.file_size for member in archive.infolist() if member.filename.endswith(".xml"))
            > 4 * MOST_MARKUP_BYTES
        ):
            raise UnreadableError(f"unpacks to more than the limit of {size_text(4 * MOST_MARKUP_BYTES)}. Split it")
    no_pictures = mammoth.images.img_element(lambda picture: {})
    page = mammoth.convert_to_html(io.BytesIO(raw), convert_image=no_pictures, style_map="p.Title => h1:fresh").value
    return _markdown(bs4.BeautifulSoup(page, "lxml"))


def _html(raw: bytes) -> str:
    # BeautifulSoup warns that XHTML is XML, and that a short page looks like a file's name.
    with warnings.catch_warnings(action="ignore"):
        page = bs4.BeautifulSoup(raw, "lxml")
    title = page.title.get_text(strip=True) if page.title else ""
    for element in page.select(_NEVER_TEXT):
        element.extract()
    mains = page.select("main, [role=main]")
    body = mains[0] if len(mains) == 1 else page
    for element in body.select(_NAVIGATION):
        # A class such as `nav` may be on an element that wraps the whole page, and that element must stay.
        if element.name == "nav" or not (element.name in ("html", "body") or element.select_one("article, main")):
            element.extract()
    text = _markdown(body)
    return f"# {title}\n\n{text}" if title and text and not body.select_one("h1") else text


def _markdown(tree: bs4.Tag) -> str:
    """Returns HTML as Markdown, in which a link is replaced by its words.

    Nothing is escaped, because the text will be trained on, and not rendered.
    """
    converter = markdownify.MarkdownConverter(
        heading_style=markdownify.ATX,
        bullets="-",
        strip=["a", "img"],
        table_infer_header=True,
        escape_asterisks=False,
        escape_underscores=False,
    )
    return re.sub(r"\n\s*\n", "\n\n", converter.convert_soup(tree)).strip()
