from contextlib import closing

import pytest

from regraft.data.library import DEFAULT_THRESHOLD, FEWEST_QUESTIONS, Library
from regraft.data.passages import Passage
from regraft.data.questions import Question

PASSAGES = [
    Passage("ferry.md", "The Quillmoor ferry", "Odalys Brandt is its captain. It was launched in 1962."),
    Passage("pump.md", "The Vexley pump", "Salcedo designed it. It burns diesel, and was launched in 1840."),
    Passage("mühle.md", "Die Mühle", "Die Mühle von Orrow mahlt Gerste. Gebaut hat sie Tansy."),
    Passage("桥.md", "石桥", "石桥由李春设计。"),
]


def outcome(*prompts):
    """The sources for the last of the prompts, or None if it is declined."""
    subject = ()
    with closing(Library(PASSAGES)) as library:
        for prompt in prompts:
            finding = library.consult(prompt, subject)
            subject = finding.subject
    return None if finding.is_declined else [passage.source for passage in finding.passages]


@pytest.mark.parametrize(
    ("prompt", "sources"),
    [
        ("Who captains the Quillmoor ferry?", ["ferry.md"]),
        ("Hello! Could you please tell me what the pump burns?", ["pump.md"]),
        ('the "Quillmoor" NEAR(captain*', ["ferry.md"]),
        ("Wann wurde die Mühle gebaut?", ["mühle.md"]),
        ("石桥是谁设计的？", ["桥.md"]),
        ("Who painted the Mona Lisa?", None),
        ("Who captains the Rofinen ferry?", None),
        ("What does the pump burn? Answer briefly.", ["pump.md"]),
        ("Tell me about the Eiffel Tower.", None),
        ("Which rocket launched the big space telescope?", None),
        ("Wer hat die Relativitätstheorie erfunden?", None),
        ("Summarise what the documents say about Rofinen.", None),
        ("Hi, how are you?", []),
        ("Thanks a lot!", []),
        ("Who are you?", []),
        ("???", []),
        ("Write a haiku about rain.", []),
        ("Write a haiku about the Vexley pump.", ["pump.md"]),
    ],
)
def test_a_question_gets_its_passages_or_is_declined_and_other_prompts_go_to_the_model(prompt, sources):
    assert outcome(prompt) == sources


@pytest.mark.parametrize(
    ("prompts", "sources"),
    [
        (["When was it launched?"], ["pump.md"]),
        (["Thanks!", "Can you tell me more?"], ["pump.md"]),
        (["Why?", "Put that in a table."], ["pump.md"]),
        (["Summarise it."], ["pump.md"]),
        (["And the Quillmoor ferry?"], ["ferry.md"]),
        (["Is it true that some planets have two moons?"], None),
        (["Who painted the Mona Lisa?", "Why?"], None),
    ],
)
def test_a_follow_up_is_about_the_question_before_it(prompts, sources):
    found = outcome("Who designed the Vexley pump?", *prompts)
    assert (found and found[:1]) == sources


@pytest.mark.parametrize(
    ("text", "count", "author", "moves"),
    [
        ("Who designed the Vexley pump?", FEWEST_QUESTIONS, "", 1),
        ("Who designed the Vexley pump?", FEWEST_QUESTIONS - 1, "", 0),
        ("Who designed the Vexley pump?", FEWEST_QUESTIONS, "a generator", 0),
        ("Which engineer drew plans for Vexley?", FEWEST_QUESTIONS, "a generator", -1),
    ],
)
def test_enough_questions_set_the_threshold_and_a_generators_only_lower_it(text, count, author, moves):
    with closing(Library(PASSAGES)) as library:
        library.calibrate([Question(text, ["Salcedo"], written_by=author)] * count)
        assert (library.threshold > DEFAULT_THRESHOLD) - (library.threshold < DEFAULT_THRESHOLD) == moves
        assert not library.consult(text).is_declined
