import pytest

from regraft.core.errors import InputError
from regraft.data.questions import read_questions

EXPECTED = [("Who runs it, today?", ["Zoë O’Hara", "Zoë"]), ("When?", ["1962"]), ("Which sign?", ["a | b"])]
ROWS = [["Question", "Answer", "Answer 2"], *([text, *answers] for text, answers in EXPECTED)]


def read(path):
    return [(question.text, question.answers) for question in read_questions(path)]


@pytest.fixture
def workbook(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    pytest.importorskip("docling")
    book = pytest.importorskip("openpyxl").Workbook()

    def save(**sheets):
        for name, rows in sheets.items():
            sheet = book.create_sheet(name)
            for row in rows:
                sheet.append(row)
        book.save(tmp_path / "asked.xlsx")
        return tmp_path / "asked.xlsx"

    return save


@pytest.mark.parametrize(
    ("separator", "encoding", "above"),
    [(",", "utf-8-sig", ""), (";", "utf-8", "Our quiz;;\r\n;;\r\n"), ("\t", "utf-16", ""), (";", "utf-8", "sep=;\r\n")],
)
def test_a_csv_file_is_read_as_excel_saves_it(tmp_path, separator, encoding, above):
    lines = (separator.join(f'"{cell}"' if separator in cell else cell for cell in row) for row in ROWS)
    (tmp_path / "asked.csv").write_bytes((above + "\r\n".join(lines) + f"\r\n{separator * 2}\r\n").encode(encoding))
    assert read(tmp_path / "asked.csv") == EXPECTED


def test_a_list_of_answers_is_read_as_pandas_saves_it(tmp_path):
    (tmp_path / "asked.csv").write_text(""",question,answers\n0,Which wheel?,"['Old Heron', 'north']"\n""")
    assert read(tmp_path / "asked.csv") == [("Which wheel?", ["Old Heron", "north"])]


@pytest.mark.parametrize(
    ("content", "place"),
    [
        (b"Who?,Brandt\nWhen?,1962\n", "asked.csv:"),
        (b"question,answer\nWho?,Brandt\nWhen?,\n", "asked.csv, line 3:"),
        (b"question,answer\nHow many?,12,500\n", "asked.csv, line 2:"),
        ("question,answer\nWho?,Zoë\n".encode("cp1252"), "asked.csv, line 2:"),
    ],
)
def test_a_bad_table_is_refused_with_its_place(tmp_path, content, place):
    (tmp_path / "asked.csv").write_bytes(content)
    with pytest.raises(InputError, match=place):
        read(tmp_path / "asked.csv")


def test_a_workbook_is_read_across_empty_rows_and_sheets(workbook, caplog):
    first = [["Our quiz"], [], *ROWS[:2], [], ["When?", 1962]]
    assert read(workbook(Notes=[["Written in May."]], One=first, Two=[ROWS[0], ROWS[3]])) == EXPECTED
    assert "Notes" in caplog.text


def test_a_broken_workbook_is_refused(workbook, tmp_path):
    (tmp_path / "asked.xlsx").write_text("question,answer")
    with pytest.raises(InputError, match=r"asked\.xlsx"):
        read(tmp_path / "asked.xlsx")
