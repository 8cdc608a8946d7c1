"""The prompt that shows passages before a question."""

import pytest

from regraft.data.passages import Passage
from regraft.data.prompting import closest_statement, prompt_with

CAPTAIN, SEATS = "The Quillmoor ferry is captained by Odalys Brandt.", "It carries 64 passengers."
FERRY = Passage(
    "ferry.md", "The Quillmoor ferry", f"{CAPTAIN} {SEATS} How many passengers does the ferry carry at night?"
)


@pytest.mark.parametrize(
    ("question", "closest"),
    [
        ("Who is the captain of the ferry?", CAPTAIN),
        ("How many passengers does the ferry carry at night?", SEATS),
        ("How many passengers fit on the Quillmoor ferry?", SEATS),
        ("Where is the Quillmoor ferry?", None),
        ("Why?", None),
        ("Summarise what is known of the captain.", None),
    ],
)
def test_the_closest_statement(question, closest):
    assert closest_statement([FERRY], question) == closest


def test_what_is_asked_counts_for_more_than_the_name_that_it_is_asked_of():
    passage = FERRY._replace(title="")
    assert closest_statement([passage], "What does Quillmoor take as passengers?") == SEATS


def test_the_question_comes_last_and_alone_if_there_is_no_passage():
    question = "Who is the captain?"
    assert prompt_with([FERRY], question).split("\n\n") == [FERRY.titled(), CAPTAIN, question]
    assert prompt_with([], question) == question
