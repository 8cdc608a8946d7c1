"""Reads an EPUB book into blocks, by reading each of its web pages in the book's order."""

import posixpath
import re
import zipfile
from urllib.parse import unquote

import bs4

from regraft.data.documents.blocks import Document, UnreadableError
from regraft.data.documents.html import read_page

_ENCRYPTION = "META-INF/encryption.xml"


def read_epub(book: zipfile.ZipFile) -> Document:
    def xml(name: str) -> bs4.BeautifulSoup:
        return bs4.BeautifulSoup(book.read(name), "xml")

    listing = str(xml("META-INF/container.xml").find_all("rootfile")[0]["full-path"])
    package, folder = xml(listing), posixpath.dirname(listing)
    files = {item["id"]: unquote(str(item["href"])) for item in package.find_all("item")}
    pages = [posixpath.normpath(posixpath.join(folder, files[entry["idref"]])) for entry in package.find_all("itemref")]
    locked = xml(_ENCRYPTION).find_all("CipherReference") if _ENCRYPTION in book.namelist() else []
    if {unquote(str(entry["URI"])) for entry in locked} & {*pages}:  # Many books encrypt only their fonts.
        raise UnreadableError("is encrypted by its seller. Use a copy without DRM")
    document = Document(title.get_text(strip=True) if (title := package.find("title")) else "")
    for name in dict.fromkeys(pages):
        # An EPUB's pages are XML, which may close `<title/>` or `<script/>` in a way that HTML does not know.
        page = read_page(re.sub(rb"<(title|script|style|iframe|a)\b([^<>]*)/>", rb"<\1\2></\1>", book.read(name)))
        document.blocks += page.blocks
        document.furniture += page.furniture
    return document
