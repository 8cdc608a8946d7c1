import bz2
import gzip
import io
import json
import lzma
import os

import datasets
import docx
import fpdf
import PIL.Image
import pyarrow.parquet
import pytest

from regraft.core.errors import InputError
from regraft.data.documents import cache as documents
from regraft.data.streams import MAX_RECORD_CHARACTERS, json_rows

TEXTS = ["Café Müller, at dawn.", 'The "wheel"; it\nturns.']
ROWS = [{"text": TEXTS[0], "source": None}, {"text": TEXTS[1], "source": "later text"}]
JSONL = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)
QUOTED = '"The ""wheel""; it\nturns."'
CSV = f'id,text\n1,"{TEXTS[0]}"\n2,{QUOTED}\n'
FORMS = {
    "a.jsonl": JSONL.encode(),
    "windows.JSONL": JSONL.replace("\n", "\r\n\r\n").encode("utf-8-sig"),
    "powershell.jsonl": JSONL.encode("utf-16"),
    "unmarked.jsonl": JSONL.encode("utf-16-le"),
    "array.json": json.dumps(ROWS, indent=2).encode(),
    "shard": JSONL.encode(),
    "a.jsonl.gz": gzip.compress(JSONL.encode()),
    "a.jsonl.bz2": bz2.compress(JSONL.encode()),
    "a.jsonl.xz": lzma.compress(JSONL.encode()),
    "a.jsonl.zst": pyarrow.compress(JSONL.encode(), "zstd", asbytes=True),
    "a.csv": CSV.encode(),
    "excel.csv": f"sep=;\nID;Text ;\n1;{TEXTS[0]};\n;;\n2;{QUOTED};\n".replace("\n", "\r\n").encode("utf-8-sig"),
    "unicode.tsv": f"text\tid\n{TEXTS[0]}\t1\n{QUOTED}\t2".encode("utf-16"),
    "one-column.csv": f"text\n{TEXTS[0]}\n{QUOTED}\n".encode(),
    "titled.csv": f"Export,today\n\n{CSV}".encode(),
}
PAGE = """<html><head><title>Mill</title><style>p {color: red}</style></head><body>
<nav><a href="/">Homepage</a></nav><script>tracker()</script><h2>The wheel</h2><p>It <a href="x">turns</a>.</p>
<table><tr><th>wheel</th><th>grain</th></tr><tr><td>north</td><td>barley</td></tr></table><footer>Imprint</footer></body></html>"""
TABLE = "| wheel | grain |\n| --- | --- |\n| north | barley |"


def pdf(*pages, password=None):
    """A page that is None has only a picture."""
    made = fpdf.FPDF()
    made.set_font("helvetica")
    if password:
        made.set_encryption(owner_password=password, user_password=password)
    for text in pages:
        made.add_page()
        made.cell(text=text) if text else made.image(PIL.Image.new("L", (40, 40)))
    return bytes(made.output())


def word_file():
    made, saved = docx.Document(), io.BytesIO()
    made.add_heading("The sluice", 1)
    for cell, text in zip(made.add_table(2, 2)._cells, ("wheel", "grain", "north", "barley"), strict=True):
        cell.text = text
    made.save(saved)
    return saved.getvalue()


def names(paths):
    return {each.partition("corpus/")[2] for each in paths}


@pytest.mark.parametrize("name", [*FORMS, "a.parquet", "saved"])
def test_every_format_gives_the_same_documents(see, tmp_path, name):
    if name in FORMS:
        (tmp_path / name).write_bytes(FORMS[name])
    elif name == "a.parquet":
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(ROWS), tmp_path / name)
    else:
        splits = {"train": datasets.Dataset.from_list(ROWS), "test": datasets.Dataset.from_list([{"text": "Secret."}])}
        datasets.DatasetDict(splits).save_to_disk(tmp_path / name)
        datasets.load_from_disk(tmp_path / name)["train"].map(lambda row: row)  # It leaves a copy in the folder.
    seen = see(name)
    assert seen.documents == TEXTS
    assert bool(seen.warnings) == (name == "titled.csv")


def test_a_windows_code_page_is_not_guessed_and_can_be_named(see, tmp_path):
    (tmp_path / "a.csv").write_bytes(CSV.encode("cp1252"))
    assert "a.csv, line 2: " in see("a.csv", status=1)
    assert see({"path": "a.csv", "encoding": "cp1252"}).documents == TEXTS
    assert "ansi" in see({"path": "a.csv", "encoding": "ansi"}, status=2)


@pytest.mark.parametrize(
    ("text", "place"), [("id,text\n1,a,b\n", "a.csv, line 2: "), ('text\na\n"b\nc\n', "a.csv, line 3: ")]
)
def test_a_csv_that_could_be_misread_is_refused(see, tmp_path, text, place):
    (tmp_path / "a.csv").write_text(text)
    assert place in see("a.csv", status=1)


@pytest.mark.parametrize("name", ["a.jsonl.gz", "a.jsonl.xz", "a.jsonl.zst"])
def test_a_compressed_file_that_was_cut_off_is_refused(see, tmp_path, name):
    (tmp_path / name).write_bytes(FORMS[name][:-8])
    assert f"{name}: " in see(name, status=1)


def test_a_folder_of_documents_is_read_and_every_other_file_is_named_with_its_cause(see, folder, cli, data_config):
    read = {
        "a/page.html": PAGE,
        "b/deep/Manual.PDF": pdf("The first page.", None, "The third page."),
        "c/test-plan.pdf.gz": gzip.compress(pdf("The plan.")),
        "d/sluice.docx": word_file(),
        "e/dev/notes.md": "# Notes",
        "f/types.csv": "wheel;grain\nnorth;barley\n",
        "g/columns.csv": "name,type\nid,number\nbody,text\n",
    }
    unread = {
        "scan.pdf": (pdf(None), "no text layer"),
        "locked.pdf": (pdf("Secret.", password="x"), "is encrypted"),
        "locked.docx": (b"\xd0\xcf\x11\xe0" + bytes(600), "is encrypted"),
        "cut.pdf": (pdf("Cut off.")[:200], "is broken"),
        "cut.docx": (word_file()[:2000], "is broken"),
        "menu.html": ("<nav>Homepage</nav>", "holds no text"),
        "empty.txt": ("", "holds no text"),
        "old.doc": ("x", "Save it as .docx"),
        "logo.png": ("x", "ocrmypdf"),
        "all.zip": ("x", "Unpack it"),
        "access.log.1": ("x", "is no man page"),
        "LICENSE": ("x", "end its name with .txt"),
        "package.json": ('{\n "name": "x"\n}', "holds no records"),
        "README.md": ("x", "name it as a source"),
        ".DS_Store": ("x", "is hidden"),
    }
    corpus = folder(read | {name: content for name, (content, _) in unread.items()})
    seen = see(corpus)
    assert seen.documents == [
        f"# Mill\n\n## The wheel\n\nIt turns.\n\n{TABLE}",
        "The first page.\n\nThe third page.",
        "The plan.",
        f"# The sluice\n\n{TABLE}",
        "# Notes",
        TABLE + "\n",
        "| name | type |\n| --- | --- |\n| id | number |\n| body | text |\n",
    ]
    assert (names(seen["sources"][0]["files"]), names(seen["skipped"])) == (read.keys(), unread.keys())
    for path, cause in seen["skipped"].items():
        assert unread[os.path.basename(path)][1] in cause
    assert "Manual.PDF: has no text layer on 1 page, perhaps scanned: 2" in seen.warnings
    assert all(name in cli("data", data_config(corpus)) for name in unread)
    assert "scan.pdf: has no text layer" in see("corpus/scan.pdf", status=1)


def test_only_a_document_that_changed_is_converted_again_and_without_the_extra_none(see, folder, monkeypatch):
    corpus, converted, call = folder({"a.html": "<p>One</p>", "b.html": "<p>Two</p>"}), [], documents.call_in_child
    see(corpus)
    monkeypatch.setattr(
        documents,
        "call_in_child",
        lambda *words, **options: converted.extend(words[1].args[0]) or call(*words, **options),
    )
    folder({"b.html": "<p>Three</p>", "copy.html": "<p>One</p>"})
    assert see(corpus, "--set=output_dir=another").documents == ["One", "Three", "One"]
    assert [path.name for path in converted] == ["b.html"]
    monkeypatch.setattr(documents, "find_spec", lambda name: None)
    assert "pip install 'regraft[documents]'" in see(folder({"c.pdf": pdf("Four")}), status=1)


def test_a_document_that_crashes_its_converter_is_named_and_stops_no_other(see, folder, tmp_path, monkeypatch):
    (tmp_path / "site").mkdir()
    crash = "lambda event, words: event == 'open' and str(words[0]).endswith('crash.html') and os.abort()"
    (tmp_path / "site/sitecustomize.py").write_text(f"import os, sys\nsys.addaudithook({crash})")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "site"), prepend=os.pathsep)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0})
    seen = see(folder({"a.html": "<p>A longer one</p>", "crash.html": "<p>Crash</p>", "z.html": "<p>Z</p>"}))
    assert (seen.documents, names(seen["skipped"])) == (["A longer one", "Z"], {"crash.html"})


@pytest.mark.parametrize("pattern", ["data/{}-00000-of-00001.jsonl", "{}/part.jsonl", "wiki.{}.txt", "{}/page.md"])
def test_a_folder_with_splits_gives_only_the_one_that_is_asked_for(see, folder, pattern):
    content = '{{"text": "{}"}}' if pattern.endswith("jsonl") else "{}"
    corpus = folder({pattern.format(split): content.format(split) for split in ("train", "test", "valid")})
    seen = see(corpus)
    assert (seen.documents, len(seen["skipped"])) == (["train"], 2)
    assert see({"path": corpus, "split": "validation"}).documents == ["valid"]
    assert "`split`" in see({"path": corpus, "split": "typo"}, status=1)


def test_a_runs_folder_inside_the_data_is_no_data(see, folder):
    corpus = folder({"a.txt": "Mine."})
    see(corpus, "--set=output_dir=corpus/run")
    folder({"run/logs/train.txt": "step 1"})
    assert see(corpus, "--set=output_dir=corpus/run").documents == ["Mine."]


def test_a_hub_id_is_read_through_the_datasets_library(see, tmp_path, monkeypatch):
    """The library takes a folder of that name, in the working folder, for the data set."""
    (tmp_path / "elsewhere/org/set").mkdir(parents=True)
    (tmp_path / "elsewhere/org/set/train.jsonl").write_text(JSONL)
    monkeypatch.chdir(tmp_path / "elsewhere")
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "downloads")
    assert see("org/set").documents == TEXTS
    assert "org/set: " in see({"path": "org/set", "split": "typo"}, status=1)


def test_a_record_past_the_limit_is_refused_by_its_line(tmp_path):
    (tmp_path / "long.jsonl").write_text('{"text": "w1"}\n' + "x" * (MAX_RECORD_CHARACTERS + 1))
    with pytest.raises(InputError, match=rf"long.jsonl, line 2: .*{MAX_RECORD_CHARACTERS:,}"):
        list(json_rows(tmp_path / "long.jsonl"))


@pytest.mark.parametrize("folder", ["exp[1]", "exp*", "exp?"])
def test_only_what_the_user_typed_is_a_pattern(cli, data_config, jsonl, tmp_path, folder):
    for name in (f"{folder}/a.jsonl", f"{folder}/more/b.jsonl", "exp1/a.jsonl", "exp1/c.jsonl"):
        jsonl(["Some text."], name)
    config = data_config("unused.jsonl").rename(tmp_path / folder / "run.json")
    command = ["data", config, "--json", "--set=model={base: ../base, instruct: ../instruct}"]
    for pattern, names in (("*.jsonl", ["a"]), ("**/[ab].jsonl", ["a", "more/b"])):
        (source,) = json.loads(cli(*command, f"--set=data.train='{pattern}'"))["sources"]
        assert source["files"] == [f"{tmp_path}/{folder}/{name}.jsonl" for name in names]
    assert f"{folder}/c.jsonl: " in cli(*command, "--set=data.train=c.jsonl", status=1)
