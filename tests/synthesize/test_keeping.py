"""What was paid for or typed is kept: the generator's replies, and the user's edits to its texts."""

import json
import shutil

import pytest

from tests.support.generator import read_rows
from tests.support.models import snapshot

MINE = {"text": "w1 w2 w3 is what I typed"}


@pytest.fixture
def texts(tmp_path):
    return tmp_path / "out/synthetic/texts.jsonl"


def rows(path):
    return list(read_rows(path))


def edit(path):
    """Drops the first text and adds one, in an editor that saves as Windows does. Returns the dropped one."""
    dropped, *kept = rows(path)
    path.write_bytes("\r\n".join(map(json.dumps, [*kept, MINE])).encode("utf-8-sig") + b"\r\n\r\n")
    return dropped


def test_edits_stay_and_a_larger_budget_only_adds_to_them(cli, arguments, texts):
    cli("synthesize", *arguments)
    dropped = edit(texts)
    edited, before = rows(texts), texts.read_bytes()
    cli("synthesize", *arguments)
    assert texts.read_bytes() == before
    cli("synthesize", *arguments, "--set=synthesize.times=16")
    assert rows(texts)[: len(edited)] == edited != rows(texts)
    assert dropped not in rows(texts)


def test_the_texts_of_a_document_that_is_removed_go_from_an_edited_file_too(cli, arguments, texts, documents):
    cli("synthesize", *arguments)
    edit(texts)
    (documents / "pump.txt").unlink()
    cli("synthesize", *arguments)
    assert MINE in rows(texts)
    assert {row.get("title") for row in rows(texts)} == {"Quillmoor", "more: Pellin", None}


def test_a_run_that_starts_from_another_takes_its_edits(cli, arguments, texts, tmp_path):
    cli("synthesize", *arguments)
    edit(texts)
    cli("synthesize", *arguments, "--set=output_dir=next", "--set=train.start_from=out")
    assert rows(tmp_path / "next/synthetic/texts.jsonl") == rows(texts)


def test_a_new_machine_pays_for_no_request_again_also_after_a_failure(cli, arguments, texts, generator, tmp_path):
    command = ["synthesize", *arguments, "--set=publish.backup=./backup"]
    generator.faults = iter([None] * 6 + [404] * 99)
    cli(*command, status=1)
    paid = set(generator.answered)
    shutil.rmtree(tmp_path / "out")
    generator.faults, generator.asked = iter(()), []
    cli(*command)
    assert paid
    assert paid.isdisjoint(generator.asked)

    edit(texts)
    cli(*command)
    before, generator.asked = snapshot(texts.parent), []
    shutil.rmtree(tmp_path / "out")
    cli(*command)
    assert not generator.asked
    assert snapshot(texts.parent) == before
    assert len(list(tmp_path.glob("backup/synthetic/*"))) == 1


@pytest.mark.full
def test_edits_are_trained_on_and_restored_and_after_the_end_they_are_refused(
    cli, flow_here, arguments, texts, generator, tmp_path
):
    cli("synthesize", *arguments)
    texts.write_text(json.dumps({"text": "w7 " * 60}) + "\n")
    run = ["run", *arguments, "--set=publish.backup=./backup"]
    flow_here(*run)
    sources = json.loads(cli("data", *arguments, "--json"))["sources"]
    assert [each["documents"] for each in sources if each["role"] == "synthetic"] == [1]
    shutil.rmtree(tmp_path / "out")
    generator.asked.clear()
    flow_here(*run)
    assert not generator.asked
    assert len(rows(texts)) == 1
    edit(texts)
    assert "synthetic/texts.jsonl has changed" in flow_here(*run, status=1)
    assert rows(texts) == [MINE]


def test_a_run_keeps_its_passages_until_its_documents_change(cli, arguments, texts, documents, generator, monkeypatch):
    cli("synthesize", *arguments)
    before, generator.asked = texts.read_bytes(), []
    monkeypatch.setattr("regraft.data.passages.title_from", lambda names: "As a later release titles it")
    cli("synthesize", *arguments)
    assert (texts.read_bytes(), generator.asked) == (before, [])
    (documents / "pump.txt").write_text("The pump has a handle of oak.")
    cli("synthesize", *arguments)
    assert {row["title"] for row in rows(texts)} == {"As a later release titles it"}
