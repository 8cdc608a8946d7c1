import json

import pytest

from regraft.data.passages import Passage
from regraft.data.wording import GIVEN_AWAY, NOT_IN_PASSAGE
from regraft.run.scores import WITH_PASSAGE, WITH_RETRIEVAL
from regraft.stages.evaluate.exam import set_exam
from regraft.stages.evaluate.knowledge import OPEN_BOOKS, Quiz
from regraft.stages.evaluate.questions import Question
from tests.support.models import add_checkpoint
from tests.support.talking import make_talking_family

TOWNS = {"Quillmoor": ("Brandt", 1962), "Vexley": ("Salcedo", 1840), "Pellin": ("Okafor", 1777)}
PASSAGES = [Passage(f"{town}.md", town, f"{name} founded the town in {year}.") for town, (name, year) in TOWNS.items()]
QUESTIONS = [
    Question(text, [str(answer)])
    for town, (name, year) in TOWNS.items()
    for text, answer in ((f"Who founded {town}?", name), (f"When was {town} founded?", year))
]


@pytest.fixture
def exam():
    return set_exam(QUESTIONS, PASSAGES, 1)


@pytest.mark.parametrize(
    ("number", "reply", "is_right"),
    [
        (0, "It was founded by brandt.", True),
        (0, "Brandt founded it in 1962.", True),
        (1, "In 1962, by Brandt.", True),
        (0, "Salcedo.", False),
        (0, "Brandtson.", False),
        (0, "Brandt or Salcedo.", False),
        (0, "Brandt. Salcedo. Okafor.", False),
        (1, "1961, 1962 or 1963", False),
        (1, "19620", False),
        (0, "", False),
    ],
)
def test_only_a_reply_that_commits_to_the_right_answer_scores(exam, number, reply, is_right):
    assert Quiz(exam, [exam.items[number]]).marks([reply, ""]).metrics["knowledge"].value == is_right


def test_reciting_all_the_documents_scores_nothing_and_counts_as_made_up(exam):
    quiz = Quiz(exam, exam.items)
    recited = quiz.marks([" ".join(each.titled() for each in PASSAGES)] * len(quiz.prompts)).metrics
    assert (recited["knowledge"].value, recited["made_up"].value) == (0, 1)
    assert quiz.marks(["I do not know."] * len(quiz.prompts)).metrics["made_up"].value == 0
    assert not any(town in item.decoy.text for item in exam.items for town in TOWNS)


def test_unfair_questions_are_dropped_and_named():
    unfair = [Question("Did Brandt found Quillmoor?", ["Brandt"]), Question("Who rules Vexley?", ["Nobody"])]
    exam = set_exam([*QUESTIONS, *unfair], PASSAGES, 1)
    assert exam.dropped == {GIVEN_AWAY: [unfair[0].text], NOT_IN_PASSAGE: [unfair[1].text]}
    assert str(exam).startswith("6 questions: yours")


@pytest.mark.parametrize("book", [WITH_PASSAGE, WITH_RETRIEVAL])
def test_only_an_open_book_shows_the_passage(exam, book):
    assert Quiz(exam, exam.items).prompts[2] == "Who founded Vexley?"
    assert Quiz(exam, exam.items, OPEN_BOOKS[book]).prompts[2] == f"{PASSAGES[1].titled()}\n\nWho founded Vexley?"


@pytest.mark.full
@pytest.mark.parametrize(("least", "status"), [(0.5, 0), (0.6, 1)])
def test_the_gate_uses_it_and_the_report_keeps_text_as_text(flow_here, tmp_path, least, status):
    family, root = make_talking_family(tmp_path / "family"), tmp_path / "run"
    root.mkdir()
    (tmp_path / "notes.txt").write_text("The first <b>word</b> is w9. The second word is w8.")
    rows = [{"question": "The <i>first</i> word?", "answer": "w9"}, {"question": "The second word?", "answer": "w8"}]
    (tmp_path / "asked.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    add_checkpoint(root, family, 1)
    knowledge = {"questions": str(tmp_path / "asked.jsonl"), "knowledge": {"documents": str(tmp_path / "notes.txt")}}
    settings = knowledge | {"quick": True, "gate": {"min": {"knowledge": least}}}
    pair = ("--base", family.base, "--instruct", family.instruct, "--domain-scale", 0.5)
    flow_here("merge", root, *pair, "--set", f"evaluate={json.dumps(settings)}", status=status)
    assert (root / "best").exists() == (status == 0)
    report = (root / "report.html").read_text()
    assert "The &lt;i&gt;first" in report
    assert "<b>word" not in report
