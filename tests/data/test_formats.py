"""Each format but PDF, as its own program would show it."""

import io
import json
import shutil
import subprocess
import zipfile

import docx
import odfdo
import openpyxl
import pptx
import pytest
from docx.opc.constants import CONTENT_TYPE, RELATIONSHIP_TYPE
from docx.opc.packuri import PackURI
from docx.opc.part import Part
from docx.oxml import parse_xml
from docx.oxml.ns import nsdecls

from regraft.core.errors import InputError
from regraft.data.documents import limits

pytestmark = pytest.mark.xdist_group("docling")  # It takes seconds to import.
needs_groff = pytest.mark.skipif(not shutil.which("groff"), reason="groff is not installed")


def saved(made):
    made.save(file := io.BytesIO())
    return file.getvalue()


def zipped(files):
    with zipfile.ZipFile(file := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return file.getvalue()


@pytest.mark.parametrize(
    ("markup", "text"),
    [
        ("It lasts 10<sup>6</sup> cycles, the 3<sup>rd</sup> time.", "It lasts 10^6 cycles, the 3rd time."),
        ("It has 83,190,556<sup>2</sup> people.", "It has 83,190,556 [2] people."),
        (
            '<p>It has 12<sup><a href="#n">1</a></sup> gates.<p>More.<ol><li id="n">In <i>May</i>.</ol>',
            "It has 12 gates.\n\nFootnote: In May.\n\nMore.",
        ),
        ('<div role="tabpanel" hidden>On Windows.</div><div aria-hidden="true">Shut.</div>', "On Windows.\n\nShut."),
        ("<p>Press <button>Save</button>, un<b>less</b> it is grey.", "Press Save, unless it is grey."),
        ("<details><summary>Why?</summary>Because.</details>", "Why?\nBecause."),
        ('<ol start="3"><li>Open<ul><li>wide</ul><li><p>Shut</ol>', "3. Open\n  - wide\n4. Shut"),
        (
            "<table><tr><th>a<th>b<tr><td rowspan=2>north<td>1<tr><td>2</table>",
            "| a | b |\n| --- | --- |\n| north | 1 |\n| north | 2 |",
        ),
        ("<pre>if a:\n    <b>b</b>()</pre>", "```\nif a:\n    b()\n```"),
        ('<div class="toc"><a href="#a">Gates</a></div><!-- no -->Text.', "Text."),
    ],
)
def test_html(read, markup, text):
    assert read("a.html", markup).text == text


@pytest.mark.parametrize(
    ("name", "markup", "text"),
    [
        ("a.md", "Run *mill* <name>, see [this](http://x.org).", "Run mill <name>, see this."),
        ("a.md", "It has 12[^a] gates.\n\n[^a]: In May.", "It has 12 gates.\n\nFootnote: In May."),
        ("a.md", "So.\n\n!!! note\n    It costs $5 or $6.", "So.\n\nNote\n\nIt costs $5 or $6."),
        ("a.txt", "A <b>tag</b> and *stars*\nstay, & so do lines.", "A <b>tag</b> and *stars*\nstay, & so do lines."),
        (
            "a.mdx",
            'import Tabs from "x"\n\n<Tabs a={{b: 1}}>\n  <Tab label="Linux">\n\n    Use `<Gate>`.\n  </Tab>\n</Tabs>',
            "Linux:\n\nUse `<Gate>`.",
        ),
        (
            "a.rst",
            "See :ref:`the gates <gates>`.\n\n.. function:: shut(gate)\n   :noindex:\n\n   Shuts it.\n\n"
            ".. code-block:: sh\n   :caption: A\n\n   # now\n   mill shut\n\n.. toctree::\n\n   other\n",
            "See the gates.\n\nshut(gate)\nShuts it.\n\n```\n# now\nmill shut\n```",
        ),
    ],
)
def test_light_markup(read, name, markup, text):
    assert read(name, markup).text == text


@pytest.mark.parametrize(
    ("name", "markup"),
    [
        ("a.rst", "Mine.\n\n.. include:: {}\n"),
        pytest.param("a.1", ".TH A 1\n.SH NAME\nMine.\n.so {}\n", marks=needs_groff),
    ],
)
def test_a_document_cannot_take_in_another_file(read, tmp_path, name, markup):
    (tmp_path / "secret").write_text("Secret.\n")
    assert read(name, markup.format(tmp_path / "secret")).text == "Mine."


def test_a_notebook(read):
    outputs = [{"text": ["\x1b[1m4\n"]}, {"data": {"image/png": "AAAA", "text/plain": "<Figure>"}}]
    cells = [{"cell_type": "markdown", "source": ["# Sums\n", "Add."]}]
    cells += [{"cell_type": "code", "source": "# two\n2 + 2", "outputs": outputs}]
    expected = "Add.\n\n```\n# two\n2 + 2\n```\n\nOutput:\n\n```\n4\n```"
    assert read("a.ipynb", json.dumps({"cells": cells})).contents == [("Sums", expected)]


@needs_groff
def test_a_man_page(read):
    page = (
        ".TH MILL 8 2026 Millwright\n.SH NAME\nmill \\- grind grain\n.SH OPTIONS\n.TP\n.B \\-v\nSay more.\n"
        '.TP\n.BI \\-\\-retries " N"\nTry that\noften. (Default 100)\n.SS Codes\n'
        ".TS\nl l.\ncode\tmeans\n_\n1\tno grain\n2\tno wind\n.TE\n.PP\nRun:\n.PP\n.nf\nmill \\e\n  \\-v\n.fi\n"
    )
    assert read("mill.8", page).contents == [
        ("mill(8): NAME", "mill - grind grain"),
        ("mill(8): OPTIONS", "-v\nSay more.\n\n--retries N\nTry that often. (Default 100)"),
        (
            "mill(8): OPTIONS: Codes",
            "| code | means |\n| --- | --- |\n| 1 | no grain |\n| 2 | no wind |\n\nRun:\n\n```\nmill \\\n  -v\n```",
        ),
    ]


@needs_groff
@pytest.mark.parametrize("device", [["-Tutf8", "-P-cbou"], ["-Tutf8", "-P-c"], ["-Tascii", "-P-cbou"]])
@pytest.mark.parametrize("width", [60, 78, 120])
def test_a_man_page_that_was_saved_as_text_gives_the_passages_of_its_source(read, device, width):
    about = "The miller grinds the grain that the neighbourhood delivers, and calculates the compensation. " * 3
    page = (
        f".TH MILL 8 2026 Millwright\n.SH NAME\nmill \\- grind grain\n.SH DESCRIPTION\n{about}\n.SH OPTIONS\n"
        f".TP\n.B \\-v\n{about}\n.TP\n.B \\-\\-retries\n{about}\n.IP \\(bu 2\nIt needs wind.\n"
    )
    groff = ["groff", "-man", *device, f"-rLL={width}n"]
    printed = subprocess.run(groff, input=page.encode(), capture_output=True, check=True).stdout
    assert read("mill.txt", printed).contents == read("mill.8", page).contents
    assert read("head.txt", printed.rstrip().rpartition(b"\n")[0]).contents == read("mill.8", page).contents


def test_an_epub_is_read_in_the_books_order(read):
    page = '<html xmlns="http://www.w3.org/1999/xhtml"><head><title/></head><body><h1>{}</h1><p>{}</p></body></html>'
    package = (
        '<package xmlns:dc="d"><metadata><dc:title>Mills</dc:title></metadata><manifest>'
        '<item id="a" href="a%20.xhtml"/>'
        '<item id="b" href="b.xhtml"/></manifest><spine><itemref idref="b"/><itemref idref="a"/></spine></package>'
    )
    files = {"META-INF/container.xml": '<container><rootfile full-path="x/p.opf"/></container>', "x/p.opf": package}
    files |= {"x/a .xhtml": page.format("Tide", "It ebbs."), "x/b.xhtml": page.format("Wind", "It blows.")}
    assert read("a.epub", zipped(files)).contents == [("Mills: Wind", "It blows."), ("Mills: Tide", "It ebbs.")]


def run(text, properties=""):
    return f'<w:r><w:rPr>{properties}</w:rPr><w:t xml:space="preserve">{text}</w:t></w:r>'


RAISED = '<w:vertAlign w:val="superscript"/>'
BOX = (
    '<w:sdt><w:sdtPr><w14:checkbox><w14:checked w14:val="{}"/></w14:checkbox>'
    "</w:sdtPr><w:sdtContent>{}</w:sdtContent></w:sdt>"
)
OLD_BOX = (
    '<w:r><w:fldChar w:fldCharType="begin"><w:ffData><w:checkBox><w:default w:val="{}"/>'
    "</w:checkBox></w:ffData></w:fldChar></w:r>"
)


@pytest.mark.parametrize(
    ("markup", "text"),
    [
        (run("It lasts 10") + run("6", RAISED) + run(" cycles."), "It lasts 10^6 cycles."),
        (run("Un") + run("believ", "<w:b/>") + run("able."), "Unbelievable."),
        (
            run("Of 83,190,556")
            + f'<w:r><w:rPr>{RAISED}</w:rPr><w:footnoteReference w:id="2"/></w:r>'
            + run(" people."),
            "Of 83,190,556 people.\n\nFootnote: In May.",
        ),
        (run("So ") + "<m:oMath><m:r><m:t>E=mc</m:t></m:r></m:oMath>" + run(" holds."), "So $E=mc$ holds."),
        (run("By ") + f'<w:fldSimple w:instr="AUTHOR">{run("Odalys")}</w:fldSimple>' + run("."), "By Odalys."),
        (run("Shown") + run(" hidden", "<w:vanish/>") + run("."), "Shown."),
        (BOX.format(1, run("☒")) + run(" Yes ") + BOX.format(0, run("☐")) + run(" No"), "☒ Yes ☐ No"),
        (OLD_BOX.format(1) + run(" Yes ") + OLD_BOX.format(0) + run(" No"), "☒ Yes ☐ No"),
    ],
)
def test_a_paragraph_is_read_as_word_shows_it(read, markup, text):
    made = docx.Document()
    made.add_heading("Mill", 1)
    made.element.body.insert(1, parse_xml(f"<w:p {nsdecls('w', 'm', 'w14')}>{markup}</w:p>"))
    notes = f'<w:footnotes {nsdecls("w")}><w:footnote w:id="2"><w:p>{run("In May.")}</w:p></w:footnote></w:footnotes>'
    part = Part(PackURI("/word/footnotes.xml"), CONTENT_TYPE.WML_FOOTNOTES, notes.encode(), made.part.package)
    made.part.relate_to(part, RELATIONSHIP_TYPE.FOOTNOTES)
    assert read("a.docx", saved(made)).contents == [("Mill", text)]


def test_a_word_files_structure(read):
    made = docx.Document()
    made.add_heading("The mill", 0)
    made.add_paragraph("Gates\t2", made.styles.add_style("TOC1", 1))
    made.sections[0].header.paragraphs[0].text = "Millwright Ltd"
    made.add_heading("Gates", 1)
    grid = made.add_table(3, 2)
    for cell, text in zip(grid._cells, ("wheel", "lasts", "north", "10", "", "7"), strict=True):
        cell.text = text
    grid.cell(1, 1).paragraphs[0].add_run("6").font.superscript = True
    grid.cell(1, 0).merge(grid.cell(2, 0))
    made.add_heading("Steps", 2)
    for step in ("Open.", "Shut."):
        made.add_paragraph(step, "List Number")
    code = made.styles.add_style("Code", 1)
    for line in ("if wind:", "    grind()"):
        made.add_paragraph(line, code)
    found = read("a.docx", saved(made))
    assert found.contents == [
        ("The mill: Gates", "| wheel | lasts |\n| --- | --- |\n| north | 10^6 |\n| north | 7 |"),
        ("The mill: Gates: Steps", "1. Open.\n2. Shut.\n\n```\nif wind:\n    grind()\n```"),
    ]
    assert sum(next(iter(found.ledger.shares.values())).dropped.values()) == 4


def test_slides(read):
    made = pptx.Presentation()
    for title, text in (("The mill", "A tour."), ("Gates", "It lasts 10")):
        slide = made.slides.add_slide(made.slide_layouts[1])
        slide.shapes.title.text, slide.placeholders[1].text = title, text
    (exponent := slide.placeholders[1].text_frame.paragraphs[0].add_run()).text = "6"
    exponent.font._element.set("baseline", "30000")
    slide.notes_slide.notes_text_frame.text = "Say why."
    assert [passage[1:] for passage in read("a.pptx", saved(made))] == [
        ("The mill", "- A tour.", 1),
        ("The mill: Gates", "- It lasts 10^6\n\nSay why.", 2),
    ]


def test_a_workbook(read):
    made = openpyxl.Workbook()
    made.active.title = "Wheels"
    for row in (["wheel", "load"], ["north", 0.25]):
        made.active.append(row)
    made.active["B2"].number_format = "0%"
    made.create_sheet("Gates").append(["Shut at dusk."])
    expected = [("mill: Wheels", "| wheel | load |\n| --- | --- |\n| north | 25% |"), ("mill: Gates", "Shut at dusk.")]
    assert read("mill.xlsx", saved(made)).contents == expected


def test_an_opendocument_text(read):
    made = odfdo.Document("text")
    made.body.clear()
    made.body.extend([odfdo.Header(1, "Gates"), odfdo.Paragraph("They shut.")])
    assert read("a.odt", saved(made)).contents == [("Gates", "They shut.")]


def test_a_file_past_a_limit_is_refused(read, monkeypatch):
    with pytest.raises(InputError, match=r"a\.docx: unpacks to more than the limit"):
        read("a.docx", zipped({"word/document.xml": bytes(limits.MOST_UNPACKED_MARKUP_BYTES + 1)}))
    monkeypatch.setattr(limits, "MOST_MARKUP_BYTES", 10)
    with pytest.raises(InputError, match=r"a\.html: is larger than the limit"):
        read("a.html", "<p>Eleven bytes")
