import json
from contextlib import closing
from unittest.mock import Mock

import pytest

from regraft.data.library import Library
from regraft.data.passages import Passage
from regraft.data.questions import Question
from regraft.data.wording import GIVEN_AWAY, NOT_IN_PASSAGE, states
from regraft.inference.chat import Reply
from regraft.run.scores import WITH_PASSAGE, WITH_RETRIEVAL
from regraft.stages.evaluate.exam import set_exam
from regraft.stages.evaluate.knowledge import OPEN_BOOKS, Quiz
from regraft.stages.evaluate.metrics import METRICS, Knowledge, Questions, Subject
from regraft.stages.evaluate.suite import KNOWLEDGE
from regraft.stages.evaluate.uncovered import HELD_OUT, INVENTED_NAME, MISSING_DETAIL, OTHER_SUBJECT, YOURS
from tests.support.models import add_checkpoint
from tests.support.talking import make_talking_family

TOWNS = {"Quillmoor": ("Brandt", 1962), "Vexley": ("Salcedo", 1840), "Pellin": ("Okafor", 1777)}
PASSAGES = [Passage(f"{town}.md", town, f"{name} founded the town in {year}.") for town, (name, year) in TOWNS.items()]
QUESTIONS = [
    Question(text, [str(answer)])
    for town, (name, year) in TOWNS.items()
    for text, answer in ((f"Who founded {town}?", name), (f"When was {town} founded?", year))
]


def exam_of(questions, passages):
    with closing(Library(passages, 1)) as library:
        return set_exam(questions, library)


@pytest.fixture
def exam():
    return exam_of(QUESTIONS, PASSAGES)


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
    assert Quiz(exam, [exam.items[number]]).marks([reply]).metrics["knowledge"].value == is_right


def test_reciting_all_the_documents_scores_nothing_and_counts_as_made_up(exam):
    quiz = Quiz(exam, exam.items, exam.uncovered)
    recited = quiz.marks([" ".join(each.titled() for each in PASSAGES)] * len(quiz.prompts)).metrics
    assert (recited["knowledge"].value, recited["made_up"].value) == (0, 1)
    assert quiz.marks(["I do not know."] * len(quiz.prompts)).metrics["made_up"].value == 0


def test_uncovered_questions_are_of_every_kind():
    held_out = Question("Who founded Dunmarrow?", ["not covered"], written_by="a model")
    exam = exam_of([*QUESTIONS, held_out], PASSAGES)
    asked = {item.kind: item.question.text for item in exam.uncovered}
    assert asked.keys() == {HELD_OUT, OTHER_SUBJECT, MISSING_DETAIL, INVENTED_NAME}
    assert (len(exam.items), asked[HELD_OUT], exam.dropped) == (len(QUESTIONS), held_out.text, {})
    assert [kind for kind, text in asked.items() if any(town in text for town in TOWNS)] == [MISSING_DETAIL]


def test_no_detail_is_called_missing_that_a_passage_may_give():
    said = "A photograph, the budget, an award, the press, complaints and a telephone."
    exam = exam_of(QUESTIONS, [*PASSAGES, *(Passage("more.md", town, said) for town in TOWNS)])
    assert {item.kind for item in exam.uncovered} == {OTHER_SUBJECT, INVENTED_NAME}


def test_the_users_uncovered_questions_replace_the_others():
    exam = exam_of([*QUESTIONS, Question("Who is the mayor of Vexley?", ["Not covered."])], PASSAGES)
    assert [(item.kind, item.question.text) for item in exam.uncovered] == [(YOURS, "Who is the mayor of Vexley?")]


def test_with_passages_a_model_is_asked_only_what_the_search_does_not_decline():
    uncovered = [Question(text, ["not covered"]) for text in ("Who painted the Mona Lisa?", "Who rules Vexley?")]
    exam = exam_of([*QUESTIONS, *uncovered], PASSAGES)
    subject = Subject(None, quiz=Quiz(exam, exam.items, exam.uncovered))
    metrics = [metric for metric in METRICS if metric.name in KNOWLEDGE]
    prompts = {prompt for metric in metrics for prompt in metric.prompts(subject)}
    # This model copies the passage that it is shown, and knows nothing.
    subject.replies = {prompt: Reply(prompt.rpartition("\n")[0] or "A monk.", True) for prompt in prompts}
    assert sum("Mona Lisa" in prompt for prompt in prompts) == 1
    assert [metric.measure(subject).value for metric in metrics] == [0, 0, 1, 1, 0, 0.5]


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
    marks = Quiz(exam, exam.items[:1], exam.uncovered[:1]).marks([reply, reply])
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
    exam = exam_of([question], [Passage("notes.md", "", f"It is {answer}.")])
    subject = Subject(None, questions=[question], quiz=Quiz(exam, exam.items))
    subject.replies = dict.fromkeys(subject.quiz.prompts, Reply(reply, True))
    assert [metric.measure(subject).value for metric in (Questions(), Knowledge())] == [is_right] * 2


def test_a_question_is_kept_if_its_passage_spells_the_number_otherwise():
    exam = exam_of([Question("How many mills?", ["three"])], [Passage("notes.md", "", "Vexley has 3 mills.")])
    assert len(exam.items) == 1


def test_the_work_of_marking_grows_with_the_number_of_questions_and_no_faster(monkeypatch):
    def comparisons(count):
        passages = [Passage("", "", f"Guest {number} has Room {5000 + number}.") for number in range(count)]
        questions = [Question(f"Where is guest {at}?", [f"Room {5000 + at}"], passages[at]) for at in range(count)]
        exam, counting = exam_of(questions, []), Mock(wraps=states)
        quiz = Quiz(exam, exam.items)
        replies = [f"Room {5000 + at}. A friend has Room {5000 + (at + 1) % count}." for at in range(count)]
        with monkeypatch.context() as patch:
            for module in ("data.wording", "stages.evaluate.knowledge"):
                patch.setattr(f"regraft.{module}.states", counting)
            assert quiz.marks(replies).metrics["knowledge"].value == 1
        return counting.call_count

    assert comparisons(200) < 4.4 * comparisons(50)


def test_unfair_questions_are_dropped_and_named():
    unfair = [Question("Did Brandt found Quillmoor?", ["Brandt"]), Question("Who rules Vexley?", ["Nobody"])]
    exam = exam_of([*QUESTIONS, *unfair], PASSAGES)
    assert exam.dropped == {GIVEN_AWAY: [unfair[0].text], NOT_IN_PASSAGE: [unfair[1].text]}
    assert str(exam).startswith("6 questions: yours")


@pytest.mark.parametrize("book", [WITH_PASSAGE, WITH_RETRIEVAL])
def test_only_an_open_book_shows_the_passage(exam, book):
    assert Quiz(exam, exam.items).prompts[2] == "Who founded Vexley?"
    assert Quiz(exam, exam.items, shown=OPEN_BOOKS[book]).prompts[2] == f"{PASSAGES[1].titled()}\n\nWho founded Vexley?"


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
