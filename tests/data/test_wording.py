import pytest

from regraft.data.wording import Answers, states

STATED = [
    ("O'Hara", "It was O’Hara."),
    ("O’Hara", "o'hara's ferry"),
    ("12,500", "about 12500 people"),
    ("12500", "12\u202f500 Menschen"),
    ("12,500", "twelve thousand five hundred"),
    ("1234567.5", "1.234.567,50"),
    ("3.5", "3,5 Meter"),
    ("0.5", "It is .5 wide"),
    ("5", "5.0"),
    ("5", "It is **5km**."),
    ("three", "There are 3."),
    ("21", "twenty-one"),
    ("205", "two hundred and five"),
    ("300", "between two hundred and three hundred"),
    ("250,000", "two hundred and fifty thousand"),
    ("1,500,000", "1.5 million"),
    ("21st", "the twenty-first"),
    ("July 4, 1776", "on the 4th of July 1776"),
    ("-9", "It fell to −9 degrees."),
    ("-9", "minus nine"),
    ("1918", "1914–1918"),
    ("19", "COVID-19"),
    ("1962", "on 12/05/1962"),
    ("2", "1,2,3"),
    ("50%", "50 per cent"),
    ("50 percent", "50%"),
    ("50", "50%"),
    ("C++", "It is written in `c++`."),
    ("C", "C, and not C++"),
    ("--force", "Pass --force."),
    ("A 320", "an A320"),
    ("A320", "an A-320"),
    ("!=", "Write `!=`."),
    ("Old Heron.", "old\nheron"),
    ("北京", "首都是北京。"),
    ("दिल्ली", "राजधानी दिल्ली है"),
]
NOT_STATED = [
    ("5", "3.5"),
    ("3", "3.5"),
    ("500", "12,500"),
    ("500", "12 500"),
    ("3", "3 million"),
    ("20", "twenty-one"),
    ("2", "1/2"),
    ("30", "at 10:30"),
    ("3", "MP3"),
    ("3.1", "Python 3.10"),
    ("1", "No one knows, as it is one of many."),
    ("2", "the second"),
    ("9", "-9"),
    ("9", "−9"),
    ("-9", "9"),
    ("C", "C++"),
    ("C", "C#"),
    ("C++", "C"),
    ("50%", "50 people"),
    ("--force", "by force"),
    (".NET", "a net"),
    ("=", "a == b"),
    ("Brandt", "Brandtson"),
    ("", "anything"),
]


@pytest.mark.parametrize(("answer", "text"), STATED)
def test_an_answer_is_found_however_it_is_spelled(answer, text):
    assert states(answer, text)


@pytest.mark.parametrize(("answer", "text"), NOT_STATED)
def test_a_part_of_another_number_or_name_is_not_the_answer(answer, text):
    assert not states(answer, text)


def test_the_index_of_answers_finds_what_the_matcher_does():
    answers = Answers(answer for answer, _ in STATED + NOT_STATED)
    for _, text in STATED + NOT_STATED:
        assert answers.stated_in(text) == {answer for answer in answers.all if states(answer, text)}
