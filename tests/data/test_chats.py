import json
import re

import pyarrow.parquet
import pytest

from regraft.data.shapes import Fields, content_of
from regraft.data.templates import Template
from tests.support.models import edit_json
from tests.support.templates import OWN, R1_END, REAL, byte_tokenizer

EMPTY_THOUGHT = "<think>\n\n</think>\n\n"
# How a reply is written when others follow, and as the last.
REPLIES = {
    "llama3_1": ("{}<|eot_id|>",) * 2,
    "qwen3": ("{}<|im_end|>", EMPTY_THOUGHT + "{}<|im_end|>"),
    "gemma": ("{}<end_of_turn>",) * 2,
    "mistral_medium_3_5": ("{}</s>",) * 2,
    "deepseek_r1_distill": ("{}" + R1_END,) * 2,
}
CALLS = {
    "llama3_1": '{"name": "tide", "parameters": {"port": "Velwick"}}<|eot_id|>',
    "qwen3": '<tool_call>\n{"name": "tide", "arguments": {"port": "Velwick"}}\n</tool_call><|im_end|>',
    "mistral_medium_3_5": '[TOOL_CALLS]tide[ARGS]{"port": "Velwick"}</s>',
}
TOOL = {"name": "tide", "description": "High water.", "parameters": {"type": "object", "properties": {}}}
CALL = {"name": "tide", "arguments": {"port": "Velwick"}}


def turns(*texts, keys=("role", "content"), roles=("user", "assistant")):
    return [dict(zip(keys, (roles[number % 2], text), strict=True)) for number, text in enumerate(texts)]


def parts(text):
    return [{"type": "text", "text": text}]


def families(*names):
    real = [pytest.param(name, True, marks=pytest.mark.full, id=f"real {name}") for name in names]
    return pytest.mark.parametrize(
        ("kind", "is_real"), [*(pytest.param(name, False, id=name) for name in names), *real]
    )


@pytest.fixture
def kind():
    return "qwen3"


@pytest.fixture
def is_real():
    return False


@pytest.fixture
def template(kind, is_real):
    return (REAL / f"{kind}.jinja").read_text() if is_real else OWN[kind]


@families(*REPLIES)
def test_every_shape_has_a_loss_on_the_replies_and_their_ends_and_nowhere_else(see, jsonl, kind):
    texts, (earlier, last) = ("Is it Paris.", "Paris.", "And Italy's?", "Rome."), REPLIES[kind]
    both, second = [earlier.format("Paris."), last.format("Rome.")], [last.format("Rome.")]
    rows = [
        ({"messages": turns(*texts)}, texts, both),
        ({"messages": json.dumps(turns(*texts))}, texts, both),
        ({"conversations": turns(*texts, keys=("from", "value"), roles=("human", "gpt"))}, texts, both),
        ({"messages": turns(*map(parts, texts))}, texts, both),
        ({"instruction": texts[2], "input": "", "output": texts[3], "history": [texts[:2]]}, texts, both),
        ({"prompt": turns(*texts[:3]), "completion": turns(*texts)[3:]}, texts, second),
        ({"prompt": "<s>" + texts[2], "completion": texts[3] + "</s>"}, texts[2:], second),
        ({"instruction": "Name it.", "input": "Italy", "output": "Rome."}, ("Name it.\n\nItaly", "Rome."), second),
    ]
    seen = see(jsonl(row for row, _, _ in rows))
    assert seen.scored == [scored for _, _, scored in rows]
    for sample, (_, said, _) in zip(seen["samples"], rows, strict=True):
        assert sample["input_ids"] == seen.tokenizer.apply_chat_template(turns(*said), return_dict=False)
        assert all(label in (token, -100) for token, label in zip(*sample.values(), strict=True))
    assert "template" not in seen.warnings


@families(*CALLS)
def test_a_tool_is_offered_and_its_call_is_learned_as_an_object_in_every_shape(see, jsonl, kind):
    question, result, rest = turns("High water?"), 'at "six"', turns("", "At six.", "Thanks", "Any time.")[1:]
    as_text = {"id": "call_0123456789", "function": CALL | {"arguments": json.dumps(CALL["arguments"])}}
    open_ai = [{"role": "assistant", "content": None, "tool_calls": [as_text]}, {"role": "tool", "content": result}]
    share_gpt = [{"from": "function_call", "value": json.dumps(CALL)}, {"from": "observation", "value": result}]
    use = {"type": "tool_use", "id": "t1", "name": "tide", "input": CALL["arguments"]}
    answer = {"type": "tool_result", "tool_use_id": "t1", "content": result}
    in_parts = [{"role": "assistant", "content": [use]}, {"role": "user", "content": [answer]}]
    rows = [
        {"messages": [*question, *open_ai, *rest], "tools": [{"type": "function", "function": TOOL}]},
        {"conversations": [*question, *share_gpt, *rest], "tools": json.dumps([TOOL])},
        {"messages": [*question, *in_parts, *rest], "tools": [TOOL]},
    ]
    seen, (earlier, last) = see(jsonl(rows)), REPLIES[kind]
    assert seen.scored == [[CALLS[kind], earlier.format("At six."), last.format("Any time.")]] * 3
    assert seen.text.count("High water.") == 3
    assert "template" not in seen.warnings


@families("qwen3", "deepseek_r1_distill")
def test_the_last_thought_is_learned_and_the_template_is_blamed_for_the_others(see, jsonl, kind):
    inline = turns("One?", "<think>\nEasy.\n</think>\n\nOne.", "Two?", "<think>\nHarder.\n</think>\n\nTwo.")
    apart = turns("Two?", "Two.")
    apart[1]["reasoning"] = "Harder."
    seen = see(jsonl([{"messages": inline}, {"messages": apart}]))
    # R1's generation prompt has the opening of the thought.
    expected = ("<think>\n{}<|im_end|>" if kind == "qwen3" else "{}" + R1_END).format("Harder.\n</think>\n\nTwo.")
    assert [each[-1] for each in seen.scored] == [expected] * 2
    assert seen.scored[0][0].strip() == REPLIES[kind][0].format("One.")
    assert "the chat template leaves thoughts out of 1 conversation, first at" in seen.warnings
    assert "max_length" not in seen.warnings


@families(*REPLIES)
def test_a_question_that_quotes_the_markup_or_the_reply_gets_no_loss(see, jsonl, kind, template):
    quoted = byte_tokenizer(template).apply_chat_template(turns("Hi", "Yes.", "Hi"), tokenize=False)[-90:]
    earlier, last = REPLIES[kind]
    seen = see(jsonl([{"messages": turns(f"See: {quoted} and?", "Yes.", f"Yes. {quoted}?", "Yes.")}]))
    assert seen.scored == [[earlier.format("Yes."), last.format("Yes.")]]


@families("gemma")
def test_what_a_template_cannot_write_is_never_trained_as_an_empty_reply(see, jsonl):
    called = {"messages": [*turns("When?"), {"role": "assistant", "tool_calls": [CALL]}], "tools": [TOOL]}
    assert "the chat template cannot write its tool calls" in see(jsonl([called]), status=1)
    seen = see(jsonl([called, {"messages": turns("When?", "Six.")}]))
    assert seen.scored == [["Six.<end_of_turn>"]]
    assert "leaves tool calls out of 1 conversation" in seen.warnings
    refused = {"messages": [*turns("When?", "Well"), {"role": "tool", "content": "6"}, *turns("", "Six.")[1:]]}
    assert "line 1: the chat template refuses" in see(jsonl([refused]), status=1)


@pytest.mark.full
def test_under_every_published_template_the_replies_have_a_loss_and_the_questions_none():
    chat = content_of({"messages": turns("Quay?", "Barley.", "Dock?", "Slate.")}, Fields("text", "messages"))
    paths = [path for path in sorted(REAL.glob("*.jinja")) if not re.search("training|idefics|llava|vlm", path.name)]
    assert len(paths) > 50
    wrong = {}
    for path in paths:
        text, replies, _ = Template(byte_tokenizer(path.read_text())).render(chat)
        first, second = (text[start:end] for start, end in replies)
        if not ("Barley." in first and "Slate." in second) or re.search("Quay|Dock", first + second):
            wrong[path.name] = first, second
    assert not wrong


@pytest.mark.full
@pytest.mark.parametrize("name", ["glm5_1", "gptoss", "gemma4", "deepseekv3", "qwen3_coder"])
def test_a_call_that_ends_in_its_own_way_has_a_loss_and_its_result_none(name):
    used = [
        {"role": "assistant", "tool_calls": [CALL | {"id": "a"}]},
        {"role": "tool", "content": "Ebb", "tool_call_id": "a"},
    ]
    row = {"messages": [*turns("When?"), *used, *turns("", "Six.", "Sure?", "Yes.")[1:]], "tools": [TOOL]}
    template = Template(byte_tokenizer((REAL / f"{name}.jinja").read_text()))
    text, replies, _ = template.render(content_of(row, Fields("text", "messages")))
    found = [re.findall("Velwick|Ebb|Six|Sure|Yes", text[start:end]) for start, end in replies]
    assert found == [["Velwick"], ["Six"], ["Yes"]]


def test_parquets_nulls_do_not_become_arguments(see, tmp_path):
    calls = [CALL, {"name": "moon", "arguments": {"day": 3}}]
    rows = [{"messages": [*turns("?"), {"role": "assistant", "content": "", "tool_calls": [each]}]} for each in calls]
    for row in rows:
        row["messages"][0]["tool_calls"] = None
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "a.parquet")
    seen = see("a.parquet")
    assert ("null" in seen.text, '{"day": 3}' in seen.scored[1][0]) == (False, True)


def test_what_truncation_loses_is_counted(see, jsonl):
    rows = [{"messages": turns(*each)} for each in (("a", "b"), ("a", "b " * 90_000), ("a " * 100, "b"))]
    seen = see(jsonl(rows), max_length=64)
    whole = [len(seen.tokenizer.apply_chat_template(row["messages"], return_dict=False)) for row in rows[1:]]
    assert (len(seen["samples"]), seen["sources"][0]["truncated_tokens"]) == (2, sum(whole) - 2 * 64)
    assert seen["sources"][0]["truncated"] == 2
    assert "data.max_length" in seen.warnings


def test_a_token_that_the_base_has_no_row_for_is_named(see, jsonl, tmp_path):
    edit_json(tmp_path / "base/config.json", vocab_size=602)
    assert "<|im_start|>" in see(jsonl([{"messages": turns("a", "b")}]), status=1)
    assert see(jsonl(["Plain text still trains."])).documents == ["Plain text still trains."]


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"body": "a"}, "data.text_field"),
        ({"prompt": "a", "completion": None}, "completion"),
        ({"messages": turns("a")}, "has no assistant turn"),
        ({"messages": [{"content": "a"}]}, "`role`"),
        ({"messages": turns([{"type": "image_url"}], "b")}, "image_url"),
        ({"messages": turns([{"type": "text"}], "b")}, "`messages`"),
        ({"messages": [{"role": "assistant", "tool_calls": [CALL | {"arguments": "{"}]}]}, "JSON object"),
        ({"messages": turns("a", "b"), "tools": "tide"}, "`tools`"),
    ],
)
def test_a_bad_record_is_named_by_its_line(see, jsonl, row, cause):
    output = see(jsonl(["good", row]), status=1)
    assert "a.jsonl, line 2: " in output
    assert cause in output
