"""The prompts that ask a server for a list about a whole passage, and the fields that get much from one request."""

import json
import random
import re

import pytest

from regraft.inference.chat import Reply
from regraft.stages.synthesize.cleaning import items_of
from tests.support.generator import completion, read_rows


@pytest.fixture
def synthesize(cli, arguments):
    return lambda *more: json.loads(cli("synthesize", arguments[0], "--json", "--set=synthesize.times=20", *more))


@pytest.fixture
def texts(tmp_path):
    return lambda: list(read_rows(tmp_path / "out/synthetic/texts.jsonl"))


def lines_for(request, number=0):
    """Each sentence's words in another order."""
    subject = request["messages"][-1]["content"].rpartition("\n\n")[0]
    chance = random.Random(request["seed"] + number)
    parts = [re.findall(r"\w+", part.lower()) for part in re.findall(r"^\d\. (.*)", subject, re.M) or [subject]]
    return [" ".join(chance.sample(words, len(words))) for words in parts]


def serve(generator, refuses=None, said="no", choices=lambda request: range(request.get("n", 1))):
    """Makes the stand-in take `n` and `response_format`, and returns the requests that it answers."""
    answered = []

    def answer(request):
        if refuses in request:
            return 400, {"error": {"message": said}}
        answered.append(request)
        written = (lines_for(request, number) for number in choices(request))
        as_text = (lambda lines: json.dumps({"lines": lines})) if "response_format" in request else "\n".join
        return 200, {"choices": [completion("stop", content=as_text(lines))[1]["choices"][0] for lines in written]}

    generator.special = answer
    return answered


def test_one_request_gives_many_texts_and_each_line_is_one(synthesize, generator, texts):
    answered = serve(generator)
    report = synthesize()
    assert report["files"]["texts"]["tokens"] > 0.9 * report["budget"]
    assert len(answered) < report["asked"] / 2 < len(texts()) / 2
    lists = [request["response_format"]["json_schema"] for request in answered if "response_format" in request]
    assert {wanted["schema"]["properties"]["lines"]["minItems"] for wanted in lists} == {2}
    assert {row["prompt"] for row in texts()} == {0, 1, 2}
    assert not any("lines" in row["text"] for row in texts())
    assert not any({"captain", "seats"} <= {*row["text"].split()} for row in texts() if row["prompt"] < 2)


@pytest.mark.parametrize("field", ["n", "response_format", "chat_template_kwargs"])
@pytest.mark.parametrize("is_named", [True, False])
def test_a_server_that_refuses_one_field_still_gets_the_others(synthesize, generator, field, is_named):
    answered = serve(generator, field, f"'{field}' is not supported" if is_named else "bad request\n")
    report = synthesize("--set=synthesize.times=60")
    assert report["files"]["texts"]["tokens"] > 0.9 * report["budget"]
    sent = {name for request in answered for name in request}
    assert {"n", "response_format", "chat_template_kwargs"} - sent == {field}


@pytest.mark.parametrize("choices", [lambda request: [0], lambda request: [0] * request.get("n", 1)])
def test_a_server_that_gives_one_choice_or_equal_choices_is_asked_for_each(synthesize, generator, choices):
    answered = serve(generator, choices=choices)
    report = synthesize()
    assert report["asked"] == len({request["seed"] for request in answered}) == len(answered)
    assert report["files"]["texts"]["tokens"] > 0.9 * report["budget"]


@pytest.mark.parametrize("as_json", [True, False])
def test_a_bad_line_and_a_cut_off_line_cost_only_themselves(synthesize, generator, texts, as_json):
    def answer(request):
        lines = ["the herd numbers 99", lines_for(request)[0], "the fuel now"]
        return completion("length", content=json.dumps({"lines": lines})[:-3] if as_json else "\n".join(lines))

    generator.special = answer
    assert synthesize()["files"]["texts"]["dropped"]["a number that is not in its passage"]
    assert len({row["source"] for row in texts()}) == 3
    assert not any("99" in row["text"] or "fuel" in row["text"] for row in texts())


def test_a_small_budget_still_gets_a_text_under_a_long_title(synthesize, generator, documents, texts):
    rows = "\n".join(f"- Bolt {number} is steel." for number in range(20))
    (documents / "bolts.md").write_text(f"# {'very ' * 12}long title\n\n{rows}\n")
    serve(generator)
    synthesize("--set=synthesize.times=1")
    assert any("bolt" in row["text"] for row in texts())


def test_an_answer_on_the_next_line_stays_with_its_question():
    reply = Reply("1. Who steers?\n   Brandt does.\n\n2) How many seats?\n- What colour? Orange.", True)
    assert items_of(reply) == ["Who steers? Brandt does.", "How many seats?", "What colour? Orange."]
