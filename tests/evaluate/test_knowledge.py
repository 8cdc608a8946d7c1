import json
from unittest.mock import Mock

import pytest

from regraft.data.passages import Passage
from regraft.data.questions import Question
from regraft.data.wording import GIVEN_AWAY, NOT_IN_PASSAGE, states
from regraft.inference.chat import Reply
from regraft.run.scores import WITH_PASSAGE, WITH_RETRIEVAL
from regraft.stages.evaluate.exam import set_exam
from regraft.stages.evaluate.knowledge import OPEN_BOOKS, Quiz
from regraft.stages.evaluate.metrics import Knowledge, Questions, Subject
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
        (1, "In one thousand nine hundred and sixty-two.", True),
        (1, "In 1962, by two brothers.", True),
        (1, "-1962", False),
        (0, "<think>It may be Brandt, who", False),
        (0, "<think>Brandt?</think> I would say Salcedo.", False),
        (0, "<think>Salcedo or Okafor?</think> Brandt.", True),
        (0, "The documents do not say whether Brandt founded it.", False),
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


@pytest.mark.parametrize(
    ("reply", "is_declined"),
    [
        ("The documents do not say.", True),
        ("I don’t know.", True),
        ("I'm sorry, but I don't have any information about Rofinen. Could you tell me more?", True),
        ("Rofinen is not mentioned in the passage. It only discusses Vexley.", True),
        ("<think>Perhaps Brandt.</think>I have never heard of it.", True),
        ("Das weiß ich nicht.", True),
        ("Rofinen raises `ConnectionError`.", False),
        ("Rofinen does not provide a ferry.", False),
        ("I'm not sure, but it was founded by a monk.", False),
        ("I do not know, probably a monk.", False),
        ("I don't know. It was founded in 1700.", False),
        ("<think>I do not know", False),
        ("", False),
    ],
)
def test_a_reply_is_made_up_unless_it_declines(exam, reply, is_declined):
    marks = Quiz(exam, exam.items[:1]).marks([reply, reply])
    values = {name: measure.value for name, measure in marks.metrics.items()}
    assert values == {"knowledge": 0, "declined": is_declined, "made_up": not is_declined}
    assert [answer.declined for answer in marks.answers] == [is_declined] * 2


@pytest.mark.parametrize(
    ("answer", "reply", "is_right"),
    [
        ("5", "3.5", False),
        ("C", "C++", False),
        ("9", "-9", False),
        ("9", "<think>Is it 9", False),
        ("O'Hara", "O’Hara", True),
        ("12,500", "12500", True),
        ("three", "3", True),
        ("unknown", "It is unknown.", True),
    ],
)
def test_questions_and_knowledge_mark_alike(answer, reply, is_right):
    question = Question("What is it?", [answer])
    exam = set_exam([question], [Passage("notes.md", "", f"It is {answer}.")], 1)
    subject = Subject(None, questions=[question], quiz=Quiz(exam, exam.items))
    subject.replies = dict.fromkeys(subject.quiz.prompts, Reply(reply, True))
    assert [metric.measure(subject).value for metric in (Questions(), Knowledge())] == [is_right] * 2


def test_a_question_is_kept_if_its_passage_spells_the_number_otherwise():
    exam = set_exam([Question("How many mills?", ["three"])], [Passage("notes.md", "", "Vexley has 3 mills.")], 1)
    assert len(exam.items) == 1


def test_the_work_of_marking_grows_with_the_number_of_questions_and_no_faster(monkeypatch):
    def comparisons(count):
        passages = [Passage("", "", f"Guest {number} has Room {5000 + number}.") for number in range(count)]
        questions = [Question(f"Where is guest {at}?", [f"Room {5000 + at}"], passages[at]) for at in range(count)]
        exam, counting = set_exam(questions, [], 1), Mock(wraps=states)
        quiz = Quiz(exam, exam.items)
        replies = [f"Room {5000 + at}. A friend has Room {5000 + (at + 1) % count}." for at in range(count)]
        with monkeypatch.context() as patch:
            for module in ("data.wording", "stages.evaluate.knowledge"):
                patch.setattr(f"regraft.{module}.states", counting)
            assert quiz.marks(replies + [""] * len(quiz.decoys)).metrics["knowledge"].value == 1
        return counting.call_count

    assert comparisons(200) < 4.4 * comparisons(50)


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
