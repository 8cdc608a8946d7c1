"""Texts whose answer is the passage's own sentence, the report of what no text covers, and uncovered questions."""

import json
from collections import Counter
from itertools import islice, pairwise

import pytest

from regraft.data.passages import Passage
from regraft.stages.synthesize.filters import Grounding
from regraft.stages.synthesize.quoting import Quoter
from tests.support.generator import completion, read_rows

CAPTAIN, SEATS = "Its captain is Odalys Brandt.", "The ferry has seats for 64 passengers."
FERRY = Grounding(Passage("ferry.md", "", f"{CAPTAIN} {SEATS} Who owns the ferry now? [citation needed]"), 0.5, len)


@pytest.mark.parametrize(
    ("question", "asked_about", "answer"),
    [
        ("Who steers the ferry?", CAPTAIN, CAPTAIN),
        ("How many passengers have seats?", CAPTAIN, SEATS),
        ("How many people does Odalys Brandt carry?", SEATS, SEATS),
        ("Is a citation needed?", "[citation needed]", None),
        ("Which colour is the hull?", CAPTAIN, None),
    ],
)
def test_a_question_keeps_its_sentence_unless_it_is_clearly_about_another(question, asked_about, answer):
    assert Quoter(FERRY).answer_to(question, asked_about) == answer


def test_the_sentence_that_names_the_subject_does_not_draw_every_question():
    pump = Passage("pump.md", "The bilge pump", "The bilge pump was designed in Vexley. It runs on diesel.")
    quoter = Quoter(Grounding(pump, 0.5, len))
    assert quoter.answer_to("Which fuel does the bilge pump use?", "It runs on diesel.") == "It runs on diesel."


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("-f, --fresh\nStart anew. Remove the links.", ["-f, --fresh: Start anew.", "-f, --fresh: Remove the links."]),
        ("- `a`: Is one. It adds.\n- `b`: Is two.", ["`a`: Is one.", "`a`: It adds.", "`b`: Is two."]),
        ("--tries N\nTry often.\n\nIt ends\nsoon.", ["--tries N: Try often.", "It ends soon."]),
        ("`mill` grinds grain. It needs wind.", ["`mill` grinds grain.", "It needs wind."]),
        (
            "Codes:\n\n| code | means |\n| --- | --- |\n| 1 | no grain |\n| 2 |  |\n\nThat is all.",
            ["Codes:", "code: 1; means: no grain", "code: 2", "That is all."],
        ),
    ],
)
def test_a_quoted_sentence_names_its_option_and_a_quoted_row_its_columns(text, expected):
    assert Grounding(Passage("mill.md", "", text), 0.5, len).sentences == expected


def test_fragments_go_to_the_sentence_that_has_the_fewest_texts():
    fragments = [text.split("? ") for text in islice(Quoter(FERRY).fragments(0, Counter({CAPTAIN: 4})), 6)]
    assert Counter(answer for _, answer in fragments) == {SEATS: 5, CAPTAIN: 1}
    assert all(asked in answer and asked != answer.rstrip(".") for asked, answer in fragments)


def test_no_answer_is_the_generators_and_the_report_names_what_it_left_out(cli, arguments, generator, tmp_path):
    def quiz(request):
        """Asks about each passage's first sentence, and answers falsely or invents a name for the others."""
        if not (prompt := request["messages"][-1]["content"]).startswith("quiz"):
            return None
        replies = {"Brandt": "Who is the captain?", "Salcedo": "Who designed it?", "64": "Which seats? Red ones."}
        return completion("stop", content=next((replies[key] for key in replies if key in prompt), "Has Nemo a herd?"))

    generator.special = quiz
    prompts = "--set=synthesize.prompts=[{text: 'quiz {sentence}', quotes_answer: true}]"
    report = json.loads(cli("synthesize", *arguments, prompts, "--json"))
    rows = list(read_rows(tmp_path / "out/synthetic/texts.jsonl"))
    assert {row["text"].rpartition("\n")[2] for row in rows if row["prompt"] == 0} == {
        "Who is the captain? The ferry of Quillmoor has the captain Brandt.",
        "Who designed it? The pump of Vexley was designed by Salcedo.",
    }
    left_out = [line.rpartition(": ")[2] for line in report["files"]["texts"]["left_out_sentences"]]
    assert "The seats in Quillmoor number 64." in left_out
    assert (len(left_out), report["files"]["texts"]["barren"]) == (4, 1)


def test_neighbouring_texts_are_about_different_passages(cli, arguments, tmp_path):
    cli("synthesize", *arguments)
    titles = [row["title"] for row in read_rows(tmp_path / "out/synthetic/texts.jsonl")]
    assert sum(first != second for first, second in pairwise(titles)) > len(set(titles))


def test_held_out_documents_give_uncovered_questions_unless_the_others_answer_them(cli, arguments, tmp_path):
    held_out = "Velwick\n\nThe mill of Velwick was built by Okafor. The fuel that is used in Velwick is diesel.\n"
    (tmp_path / "mill.txt").write_text(held_out)
    cli("synthesize", *arguments, "--set=evaluate={}", f"--set=data.validation={tmp_path / 'mill.txt'}")
    rows = read_rows(tmp_path / "out/synthetic/questions.jsonl")
    assert [row["question"] for row in rows if row["answer"] == "not covered"] == ["The mill of Velwick was built by?"]
    assert "Velwick" not in (tmp_path / "out/synthetic/texts.jsonl").read_text()
