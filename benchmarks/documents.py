"""How true a PDF's passages are, on two of Debian's manuals that also come as HTML: `make bench-documents`.

The HTML is read here, by none of regraft's code. Words are compared without punctuation and letter case.
"""

import argparse
import json
import os
import re
import subprocess
import sys
import tempfile
import unicodedata
from pathlib import Path

import bs4

from benchmarks.released import released_source
from benchmarks.timing import report_targets

# Each manual's package, its PDF, its web pages, and its running heads as they stand in the PDF's text.
MANUALS = {
    "Debian Policy": (
        "debian-policy",
        "usr/share/doc/debian-policy/policy.pdf.gz",
        "usr/share/doc/debian-policy/policy.html/[cau]*.html",
        r"Debian Policy Manual, Release [\d.]+|\b\d+ Chapter \d+\. [^\n]*|(?m:^\d+\.\d+\. [^\n.]+ \d+$)",
    ),
    "Debian Reference": (
        "debian-reference-en",
        "usr/share/debian-reference/debian-reference.en.pdf",
        "usr/share/debian-reference/[cpa]*.en.html",
        r"Debian Reference\s+(\d+ / \d+|[ivx]+\b)",
    ),
}
CONTENTS_ENTRY = r"[^\n.]*(?:\. ){5,}[. ]*\d*"
NOT_PROSE = ".toc, .toctree-wrapper, .footnote-reference, a.footnote, .headerlink, p.title, p.caption, div.table, pre"
FEWEST_WORDS = 6
# It prints a PDF's passages under either release.
PRINT_PASSAGES = """
import inspect, json, sys
from regraft.data.files import Ledger
from regraft.data.passages import documents_in, passages_in
from regraft.data.records import read_records
from regraft.data.settings import DataSettings, DataSource
source = DataSource(path=sys.argv[1])
is_released = "cache" in inspect.signature(read_records).parameters
records = read_records(source, DataSettings(train=[source]), *[None] * is_released, Ledger())
cut = (passages_in(document, *[source] * (not is_released)) for document in documents_in(records))
print(json.dumps([(passage.title, passage.text) for passages in cut for passage in passages]))
"""


def words(text):
    return " ".join(re.findall(r"[^\W_]+", unicodedata.normalize("NFKC", text).casefold()))


def prose_of(pages):
    """Each sentence of the pages' paragraphs, with the heading above it."""
    found = {}
    for path in pages:
        page = bs4.BeautifulSoup(path.read_bytes(), "html.parser")
        body, heading = page.select_one("[role=main]") or page, ""
        for element in body.select(NOT_PROSE):
            element.extract()
        for link in body.select("a.xref"):  # The PDF has only a section's number, and the HTML its title too.
            link.string = link.get_text().partition(",")[0]
        for element in body.find_all(["p", "h1", "h2", "h3", "h4", "h5"]):
            if element.name != "p":
                heading = words(re.sub(r"^(Chapter|Appendix)?\s*[A-Z]?[\d.]*\.\s", "", element.get_text().strip()))
                continue
            for sentence in re.split(r"(?<=[.!?])\s+(?=[A-Z])", element.get_text().strip()):
                if len(words(sentence).split()) >= FEWEST_WORDS and sentence.endswith((".", "!", "?", ":")):
                    found.setdefault(words(sentence), heading)
    return found


def measure(pdf, prose, heads, environment):
    """The shares of whole sentences, of those under the right heading, and of furniture; and the CPU seconds."""
    before = sum(os.times()[2:4])
    with tempfile.TemporaryDirectory() as cache:
        command, environment = [sys.executable, "-c", PRINT_PASSAGES, pdf], environment | {"XDG_CACHE_HOME": cache}
        passages = json.loads(subprocess.check_output(command, env=os.environ | environment))
    seconds, plain = sum(os.times()[2:4]) - before, [(words(title), f" {words(text)} ") for title, text in passages]
    titles = {sentence: [title for title, text in plain if f" {sentence} " in text] for sentence in prose}
    whole = [sentence for sentence in prose if titles[sentence]]
    placed = sum(any(title.endswith(prose[sentence]) for title in titles[sentence]) for sentence in whole)
    found = (match[0] for _, text in passages for match in re.finditer(f"{heads}|{CONTENTS_ENTRY}", text))
    furniture = sum(len(text.split()) for text in found) / sum(len(text.split()) for _, text in passages)
    return len(whole) / len(prose), placed / len(whole), furniture, seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--released", type=Path, help="a folder with mammoth and markdownify, to measure release 0.1")
    libraries, targets = parser.parse_args().released, []
    with tempfile.TemporaryDirectory() as name:
        work, versions = Path(name), {"today": {}}
        if libraries:
            versions["release 0.1"] = {"PYTHONPATH": f"{released_source(work)}{os.pathsep}{libraries.resolve()}"}
        for manual, (package, pdf, pages, heads) in MANUALS.items():
            subprocess.run(["apt-get", "download", "-qq", package], cwd=work, check=True, capture_output=True)
            subprocess.run(["dpkg-deb", "-x", deb := next(work.glob(f"{package}_*.deb")), work], check=True)
            prose = prose_of(sorted(work.glob(pages)))
            print(f"{deb.name}: {len(prose):,} sentences")
            for version, environment in versions.items():
                whole, placed, furniture, seconds = measure(work / pdf, prose, heads, environment)
                print(
                    f"  {version}: {whole:.1%} whole, {placed:.1%} placed, {furniture:.2%} furniture, {seconds:.0f} s"
                )
                if version == "today":
                    targets += [
                        (f"{manual}: 95% of the sentences whole", f"{whole:.1%}", whole >= 0.95),
                        (f"{manual}: 90% of them under their heading", f"{placed:.1%}", placed >= 0.9),
                        (f"{manual}: at most 1% furniture", f"{furniture:.2%}", furniture <= 0.01),
                    ]
    report_targets(targets)


if __name__ == "__main__":
    main()
