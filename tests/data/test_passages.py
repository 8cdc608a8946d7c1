"""Titles, and where a document is cut."""

import json
import random
import re

import pytest

from regraft.data import streams
from regraft.data.wording import sentences, words


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("# Mill\n\nIt turns.\n\n## Gates\nThey shut.", [("Mill", "It turns."), ("Mill: Gates", "They shut.")]),
        (
            "# Mill\n## Gates\n### North\nShut.\n## Wheel\nOak.",
            [("Mill: Gates: North", "Shut."), ("Mill: Wheel", "Oak.")],
        ),
        ("# Gates\nShut.\n# Wheel\nOak.", [("tide mill: Gates", "Shut."), ("tide mill: Wheel", "Oak.")]),
        ("Mill\n====\n\nIt turns.", [("Mill", "It turns.")]),
        ("Mill\n\nIt turns.", [("Mill", "It turns.")]),
        ("---\ntitle: 'Mill'\ntags: a\n---\nIt turns.", [("Mill", "It turns.")]),
        ('+++\ntitle = "Mill"\ndraft = false\n+++\nIt turns.', [("Mill", "It turns.")]),
        ("It turns.\n\nIt grinds.", [("tide mill", "It turns.\n\nIt grinds.")]),
        ("# Mill\n\n~~~\n# a comment\n\nrun\n~~~", [("Mill", "```\n# a comment\n\nrun\n```")]),
    ],
)
@pytest.mark.parametrize("suffix", [".txt", ".md"])
def test_a_passage_carries_its_title(read, text, expected, suffix):
    assert read(f"tide_mill{suffix}", text).contents == expected


def test_a_files_name_keeps_its_dots(read):
    assert read("Release 2.4 notes.md", "It is faster.")[0].title == "Release 2.4 notes"


@pytest.mark.parametrize(
    ("name", "files", "source", "title"),
    [
        ("millwright", {}, "millwright/docs", "millwright: timeouts"),
        ("clone", {"mkdocs.yml": "site_name: Millwright\n"}, "clone/docs", "Millwright: timeouts"),
        ("clone", {"mkdocs.yml": "site_name: Millwright\n"}, "clone/docs/timeouts.md", "Millwright: timeouts"),
        ("clone", {"docs/index.md": "# Millwright\nIt grinds."}, "clone/docs/*.md", "Millwright: timeouts"),
        ("manuals/millwright", {"docs/index.md": "# Introduction\nHello."}, "./manuals", "millwright: timeouts"),
        ("home/odalys", {}, "home/odalys/docs", "timeouts"),
        ("clone", {}, {"path": "clone/docs", "collection": "Mill 2"}, "Mill 2: timeouts"),
    ],
)
def test_a_title_says_which_product_it_is_about(see, folder, name, files, source, title):
    folder(files | {"docs/timeouts.md": "The default is 5 seconds."}, name)
    assert see(source, "--passages")["passages"][-1]["title"] == title


def test_a_long_text_is_cut_between_sentences_and_loses_no_word(read):
    text = " ".join(f"Gate {number + 10} shuts at dusk." for number in range(50))
    parts = [passage.text for passage in read("a.txt", text, 100)]
    assert " ".join(parts) == text
    assert all(len(part) <= 100 and part.endswith("dusk.") for part in parts)


@pytest.mark.parametrize(
    "first",
    ["It takes approx. 40 hours.", "Use a grain, e.g. Barley.", "See Fig. 3 for the wheel.", "1. Ask Dr. Brandt."],
)
def test_an_abbreviation_ends_no_sentence(first):
    assert sentences(f"{first} Then stop.") == [first, "Then stop."]


@pytest.mark.parametrize("form", ["md", "csv", "html"])
def test_each_piece_of_a_table_has_its_header_and_whole_rows(read, form):
    rows = [("gate", "opens at"), *((f"gate {number}", f"{number} o'clock. Daily") for number in range(60))]
    lines = [f"| {gate} | {time} |" for gate, time in rows]
    content = {
        "md": "\n".join([lines[0], "|-|-|", *lines[1:]]),
        "csv": "\n".join(map(",".join, rows)),
        "html": "<table>" + "".join(f"<tr><td>{gate}<td>{time}" for gate, time in rows),
    }
    pieces = [passage.text.split("\n") for passage in read(f"a.{form}", content[form], 300)]
    assert len(pieces) > 5
    assert all(piece[:2] == [lines[0], "| --- | --- |"] for piece in pieces)
    assert [row for piece in pieces for row in piece[2:]] == lines[1:]


@pytest.mark.parametrize("form", ["--retries N\n: {}", "- `--retries N`: {}", "**--retries N**\n\n{}"])
def test_an_option_stays_with_its_description(read, form):
    description = "It is tried again that often. " * 12 + "(Default 100)"
    found = read("a.md", "The mill has many options, and this is one of them.\n\n" + form.format(description), 200)
    about = [passage.text for passage in found if "tried" in passage.text or "Default" in passage.text]
    assert len(about) > 1
    assert all("--retries N" in text for text in about)


def test_no_passage_starts_with_a_sentence_that_needs_the_one_before(read):
    text = " ".join(f"Gate {number + 10} shuts at dusk. This keeps the tide out." for number in range(20))
    assert {passage.text[:4] for passage in read("a.txt", text, 130)} == {"Gate"}


def test_long_code_keeps_its_lines_and_its_introduction(read):
    lines = [f"    gate[{number}].shut()  # Now. Really" for number in range(40)]
    found = read("a.md", "To shut them all:\n\n```\n" + "\n".join(lines) + "\n```", 300)
    pieces = [re.fullmatch(r"To shut them all:\n+```\n(.*)\n```", passage.text, re.DOTALL) for passage in found]
    assert len(pieces) > 3
    assert "\n".join(piece[1] for piece in pieces).split("\n") == lines


def test_a_text_that_is_read_in_pieces_gives_the_same_passages(read, monkeypatch):
    text = "# Mill\n\n" + "".join(f"## Part {n}\n\nRun:\n\n```\n# step {n}\n\nrun\nrun\n```\n\n" for n in range(30))
    whole = read("a.md", text).contents
    monkeypatch.setattr(streams, "_TEXT_PIECE", 50)
    assert read("a.md", text).contents == whole


@pytest.mark.parametrize("seed", range(20))
def test_no_word_is_lost_and_no_passage_is_far_too_long(read, seed):
    chance, numbers = random.Random(seed), iter(range(10**6))

    def said(most):
        return " ".join(
            f"W{next(numbers)}" + chance.choice(["", "", "", ".", ":"]) for _ in range(chance.randint(1, most))
        )

    forms = [
        lambda: f"{'#' * chance.randint(2, 4)} Heading",
        lambda: said(80),
        lambda: f"- {said(30)}\n  - {said(60)}\n- {said(5)}",
        lambda: f"{said(2)}\n: {said(90)}",
        lambda: f"```\n{said(9)}\n\n{said(70)}\n```",
        lambda: f"| {said(3)} | b |\n|-|-|\n" + "\n".join(f"| {said(20)} | c |" for _ in range(4)),
    ]
    text, limit = "Start.\n\n" + "\n\n".join(chance.choice(forms)() for _ in range(15)), chance.choice([50, 200, 800])
    found = read("a.md", text, limit)
    assert {*words(text)} - {"heading"} <= {*words(found.text)}
    assert max(len(passage.text) for passage in found) <= 2 * limit + 20


def test_the_command_shows_passages_with_their_places_and_what_was_dropped(see, cli, folder, data_config, jsonl):
    page = "<title>Mill</title><nav>Home and shop</nav>" + "".join(
        f"<h2>Gate {n}</h2><p>It shuts.</p>" for n in range(30)
    )
    corpus = folder({"a.html": page})
    seen = see(corpus, "--passages", 5)
    assert (len(seen["passages"]), seen["passage_count"], seen["passages"]) == (
        5,
        30,
        see(corpus, "--passages", 5)["passages"],
    )
    first = seen["passages"][0]
    assert (first["title"][:11], first["text"], first["source"][-13:]) == ("Mill: Gate ", "It shuts.", "corpus/a.html")
    assert seen["converted"] == {first["source"]: {"kept": 121, "dropped": {"navigation": 3}}}
    shown = cli("data", data_config(corpus), "--passages")
    assert shown.count("It shuts.") == 10
    assert "kept 121 of 124 words" in shown
    cli("data", data_config(corpus), "--passages", -1, status=2)
    (record,) = see(jsonl([{"title": "Ferry", "text": "It sails."}]), "--passages")["passages"]
    assert (record["title"], record["text"]) == ("Ferry", "It sails.")


@pytest.mark.parametrize("name", ["a.md", "a.html", "a.jsonl"])
def test_a_document_that_spells_the_end_token_keeps_it_as_text(see, folder, name):
    text = "The token </s> ends a text."
    content = {"a.md": text, "a.html": text.replace("<", "&lt;"), "a.jsonl": json.dumps({"text": text})}
    seen = see(folder({name: content[name]}))
    (ids,) = (sample["input_ids"] for sample in seen["samples"])
    assert text in seen.text
    assert ids.index(seen.tokenizer.eos_token_id) == len(ids) - 1


@pytest.mark.parametrize(
    "saved",
    [
        "sep=;\nwheel;grain;load\nnorth;barley;1,5\nsouth;oats;2,5\n",
        "Wheels of the mill;;\n;;\nwheel;grain;load\nnorth;barley;1,5\nsouth;oats;2,5\n",
        "Wheels, as of May\nwheel;grain;load\nnorth;barley;1,5\nsouth;oats;2,5\n",
        '\n\nExported,today\n\nwheel,grain,load\nnorth,barley,"1,5"\nsouth,oats,"2,5"\n',
    ],
)
def test_a_table_is_found_below_whatever_a_spreadsheet_puts_above_it(read, saved):
    assert read("a.csv", saved).text == read("a.tsv", "wheel\tgrain\tload\nnorth\tbarley\t1,5\nsouth\toats\t2,5\n").text
