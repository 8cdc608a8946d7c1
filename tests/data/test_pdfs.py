"""PDFs, drawn line by line."""

import fpdf
import pytest

from regraft.core.errors import InputError

FULL = "The wheel of the tide mill turns twice a day, and the miller grinds"


class Drawn(fpdf.FPDF):
    def __init__(self):
        super().__init__(unit="pt")
        self.set_auto_page_break(False)
        self.add_page()

    def lines(self, *lines, top=100, left=72, font="times", style="", size=10):
        self.set_font(font, style, size)
        for number, line in enumerate(lines):
            self.text(left, top + 1.2 * size * number, line)
        return self

    def with_superscript(self, before, mark, after, top, size=10):
        self.lines(before, top=top, size=size)
        left = 72 + self.get_string_width(before)
        self.lines(mark, top=top - 0.4 * size, left=left, size=0.65 * size)
        self.lines(after, top=top, left=left + self.get_string_width(mark), size=size)


def by_hand(page, *objects, catalog=""):
    """A PDF of one page, whose further objects are numbered from 4. PDFium finds them without a table."""
    bodies = [f"<</Type/Catalog/Pages 2 0 R{catalog}>>", "<</Type/Pages/Kids[3 0 R]/Count 1>>"]
    bodies += [f"<</Type/Page/Parent 2 0 R/MediaBox[0 0 600 800]{page}>>", *objects]
    listed = "".join(f"{number} 0 obj\n{body}\nendobj\n" for number, body in enumerate(bodies, 1))
    return f"%PDF-1.4\n{listed}trailer\n<</Root 1 0 R>>\n%%EOF"


def stream(content):
    return f"<</Length {len(content)}>>\nstream\n{content}\nendstream"


@pytest.mark.parametrize("has_outline", [True, False])
def test_a_manual_has_its_headings_and_code_and_no_furniture(read, has_outline):
    pdf = Drawn().lines("The tide mill", size=24).lines("Contents", top=150, size=16)
    pdf.lines("1 Wheels . . . . . . . . 2", "1.1 Fees . . . . . . . . 2", "2 Gates . . . . . . . . 3", top=180)

    def heading(text, level, top):
        pdf.set_y(top - 14)
        if has_outline:
            pdf.start_section(text.partition(" ")[2], level)
        pdf.lines(text, top=top, style="B", size=16 - 3 * level)

    pdf.add_page()
    heading("1 Wheels", 0, 100)
    pdf.lines(FULL, "all night.", top=130).lines("# start it", "if tide:", "    grind()", top=170, font="courier")
    heading("1.1 Fees", 1, 720)
    pdf.lines(FULL, "barley for a fee that was set long ago. For a sack of it, the fee is", top=750)
    pdf.add_page()
    pdf.lines("12 pence.")
    heading("2 Gates", 0, 140)
    pdf.lines("They shut at dusk.", top=170)
    for number in (1, 2, 3):
        pdf.page = number
        pdf.set_font("helvetica", size=7 + number)
        pdf.lines("Millwright Ltd", top=40, size=9).lines(f"Page {number} of 3", top=810, left=280, size=9)
    found = read("a.pdf", pdf.output())
    assert [passage[1:] for passage in found] == [
        ("The tide mill: 1 Wheels", f"{FULL} all night.\n\n```\n# start it\nif tide:\n    grind()\n```", 2),
        (
            "The tide mill: 1 Wheels: 1.1 Fees",
            f"{FULL} barley for a fee that was set long ago. For a sack of it, the fee is 12 pence.",
            2,
        ),
        ("The tide mill: 2 Gates", "They shut at dusk.", 3),
    ]
    assert sorted(next(iter(found.ledger.shares.values())).dropped.values()) == [11, 18]


def test_a_paragraph_is_whole_across_columns(read):
    pdf = Drawn().lines("The wheel of the mill turns twice", "a day, and the miller then grinds")
    pdf.lines("Brandt's barley into a fine flour", "for the town.", "", "Gates shut.", left=320)
    expected = "The wheel of the mill turns twice a day, and the miller then grinds Brandt's barley into a fine flour"
    assert read("a.pdf", pdf.output()).text.replace("’", "'") == f"{expected} for the town.\n\nGates shut."


@pytest.mark.parametrize(
    ("left", "right", "whole"),
    [
        ("build-", "runner", "build-runner"),
        ("KX-", "220", "KX-220"),
        ("--dry-", "run", "--dry-run"),
        ("docu-", "ments", "documents"),
        ("some-", "thing", "something"),
        ("Getrei-", "desack", "Getreidesack"),
        ("pre-", "and post-war", "pre- and post-war"),
    ],
)
def test_a_hyphen_at_a_lines_end_stays_only_if_it_is_part_of_the_word(read, left, right, whole):
    assert read("a.pdf", Drawn().lines(f"{FULL} {left}", f"{right} daily.").output()).text == f"{FULL} {whole} daily."


def test_a_footnote_or_an_exponent_changes_no_number(read):
    pdf = Drawn()
    pdf.with_superscript("The wheel of the tide mill lasts for 10", "6", " turns.", top=100)
    pdf.with_superscript("The whole country has 83,190,556", "2", " people.", top=130)
    pdf.lines("They all eat bread.", top=160)
    pdf.with_superscript("", "2", " As counted in May.", top=780, size=8)
    assert read("a.pdf", pdf.output()).text.split("\n\n") == [
        "The wheel of the tide mill lasts for 10^6 turns.",
        "The whole country has 83,190,556 people.",
        "Footnote: As counted in May.",
        "They all eat bread.",
    ]


@pytest.mark.parametrize("rules", ["ALL", "NONE"])
def test_a_table_over_two_pages_keeps_its_rows_and_its_header(read, rules):
    pdf, rows = Drawn(), [("gate", "opens at"), *((f"gate {number}", f"{number + 100} bells") for number in range(60))]
    pdf.set_auto_page_break(True, 200)
    pdf.set_margins(72, 200)
    pdf.set_font("times", size=10)
    pdf.set_y(200)
    with pdf.table(rows, borders_layout=rules, text_align="LEFT"):
        pass
    pieces = [passage.text.split("\n") for passage in read("a.pdf", pdf.output())]
    assert all(piece[0] == "| gate | opens at |" for piece in pieces)
    assert [row for piece in pieces for row in piece[2:]] == [f"| {gate} | {time} |" for gate, time in rows[1:]]


def test_an_underscore_that_is_drawn_as_a_rule_is_read(read):
    pdf = Drawn().lines("It takes a size")
    right = 72 + pdf.get_string_width("It takes a size")
    pdf.line(right + 0.6, 100, right + 3.6, 100)
    assert read("a.pdf", pdf.lines("t argument.", left=right + 4).output()).text == "It takes a size_t argument."


def test_a_price_list_is_no_table_of_contents(read):
    pdf = Drawn().lines("Barley . . . . . . 12", "Oats . . . . . . 7", "Rye . . . . . . 30")
    assert all(word in read("a.pdf", pdf.output()).text for word in ("Barley", "12", "Rye", "30"))


def test_a_filled_in_form_has_its_values_beside_their_labels(read):
    field = "<</Type/Annot/Subtype/Widget/FT/Tx/T({})/V({})/Rect[150 {} 300 {}]/DA(/F 10 Tf 0 g)/F 4>>"
    form = by_hand(
        "/Contents 4 0 R/Resources<</Font<</F 5 0 R>>>>/Annots[6 0 R 7 0 R]",
        stream("BT /F 10 Tf 72 700 Td (Miller:) Tj 0 -40 Td (Grain:) Tj ET"),
        "<</Type/Font/Subtype/Type1/BaseFont/Helvetica>>",
        field.format("a", "Odalys", 695, 711),
        field.format("b", "barley", 655, 671),
        catalog="/AcroForm<</Fields[6 0 R 7 0 R]/DR<</Font<</F 5 0 R>>>>>>",
    )
    assert read("a.pdf", form).text.split() == ["Miller:", "Odalys", "Grain:", "barley"]


@pytest.mark.parametrize("has_other_text", [True, False])
def test_text_in_a_font_with_no_map_to_unicode_is_named_and_not_trained_on(read, has_other_text):
    glyphs = "".join(f"{ord(letter) - 29:04x}" for letter in "The wheel turns twice a day")
    other = "/F 10 Tf 0 -40 Td (It grinds.) Tj" if has_other_text else ""
    pdf = by_hand(
        "/Contents 4 0 R/Resources<</Font<</F 5 0 R/G 6 0 R>>>>",
        stream(f"BT /G 10 Tf 72 700 Td <{glyphs}> Tj {other} ET"),
        "<</Type/Font/Subtype/Type1/BaseFont/Helvetica>>",
        "<</Type/Font/Subtype/Type0/BaseFont/X/Encoding/Identity-H/DescendantFonts[7 0 R]>>",
        "<</Type/Font/Subtype/CIDFontType2/BaseFont/X/CIDSystemInfo<</Registry(Adobe)/Ordering(Identity)>>>>",
    )
    if has_other_text:
        found = read("a.pdf", pdf)
        assert found.text == "It grinds."
        assert "ocrmypdf --force-ocr" in found.ledger.notes[0]
    else:
        with pytest.raises(InputError, match="ocrmypdf --force-ocr"):
            read("a.pdf", pdf)
