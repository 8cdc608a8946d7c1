"""The steps by which a PDF's pages become a document."""

from collections import Counter
from collections.abc import Iterator, Sequence

import pypdfium2

from regraft.core.formatting import counted, few
from regraft.data.documents.blocks import Document, UnreadableError
from regraft.data.documents.hyphens import Joiner
from regraft.data.documents.pdf.footnotes import move_footnotes
from regraft.data.documents.pdf.furniture import remove_furniture
from regraft.data.documents.pdf.headings import headings_in, title_of
from regraft.data.documents.pdf.pages import Page, read_pages
from regraft.data.documents.pdf.paragraphs import add_blocks


def read_pdf(raw: bytes) -> Document:
    try:
        pdf = pypdfium2.PdfDocument(raw)
    except pypdfium2.PdfiumError as error:
        if error.err_code in (pypdfium2.raw.FPDF_ERR_PASSWORD, pypdfium2.raw.FPDF_ERR_SECURITY):
            raise UnreadableError("is encrypted. Save a copy without the password") from None
        raise
    with pdf:
        pages = list(read_pages(pdf))
        document = Document(notes=list(_unread(pages)))
        if not (lines := [line for page in pages for line in page.lines]):
            raise UnreadableError("; and it ".join(document.notes) or f"has no text layer. {_fix(pages)}")
        sizes: Counter[float] = Counter()
        # In a typewriter's document, the monospaced font is the text's own.
        is_typed = sum(line.code is not None for line in lines) > 0.97 * len(lines) > 10
        for line in lines:
            if is_typed:
                line.code, line.ends_in_code = None, False
            sizes[line.size] += 0 if line.code or line.place else len(line.text)
        body_size = sizes.most_common(1)[0][0]
        remove_furniture(pages, body_size, document)
        joiner = Joiner(line for page in pages for line in page.lines)
        move_footnotes(pages, body_size, joiner)
        document.title = title_of(pdf, pages, body_size)
        add_blocks(document, pages, headings_in(pdf, pages, body_size), joiner)
    return document


def _unread(pages: Sequence[Page]) -> Iterator[str]:
    """Yields a warning for each kind of page whose text could not be read."""
    if pictures := [str(page.number) for page in pages if page.is_picture]:
        count = counted(len(pictures), "page")
        yield f"has no text layer on {count}, perhaps scanned: {few(pictures, 20)}. {_fix(pages)}"
    if garbled := [str(page.number) for page in pages if page.is_garbled]:
        yield (
            f"has text in a font that does not say which letters it draws, on {counted(len(garbled), 'page')}: "
            f"{few(garbled, 20)}. That text is left out. {_fix(pages)}"
        )


def _fix(pages: Sequence[Page]) -> str:
    """Returns the advice on how to recognise the text. ocrmypdf refuses a page that has any text, unless told."""
    if any(page.is_garbled for page in pages):
        flag = "--force-ocr"
    else:
        flag = "--redo-ocr" if any(page.is_picture and page.lines for page in pages) else "--skip-text"
    return f"Recognise it with `ocrmypdf {flag} IN.pdf OUT.pdf`, and use OUT.pdf"
