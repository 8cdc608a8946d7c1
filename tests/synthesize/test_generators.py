"""Generators and servers that think, refuse, chatter, or take other fields than the usual ones."""

import json
import shlex
import socket
import sys
from itertools import repeat

import pytest

from regraft.checkpoints.layouts.places import JOURNAL
from regraft.core.process.ports import free_port
from regraft.inference.chat import Reply
from regraft.stages.synthesize.cleaning import cleaned
from regraft.stages.synthesize.journal import Page
from tests.support.commands import REPOSITORY
from tests.support.generator import completion

FACT = "The ferry of Quillmoor has the captain Brandt."
SERVER = (
    "import sys, time; from tests.support.generator import serving\nwith serving(int(sys.argv[1])): time.sleep(600)"
)


def refusal(message):
    return 400, {"error": {"message": message}}


@pytest.fixture
def synthesize(cli, arguments):
    return lambda *more, status=0: cli("synthesize", *arguments, *more, status=status)


@pytest.fixture
def texts(tmp_path):
    return lambda: [json.loads(line) for line in (tmp_path / "out/synthetic/texts.jsonl").read_text().splitlines()]


@pytest.mark.parametrize("message", [{"content": "<think>The ferry"}, {"content": None, "reasoning": "The ferry"}])
def test_a_model_that_thinks_is_found_at_once_and_asked_again_when_mended(synthesize, generator, message):
    generator.special = lambda request: completion("length", **message)
    assert "thinking" in synthesize("--set=synthesize.times=200", status=1)
    assert len(set(generator.asked)) == 32
    generator.special = None
    assert not json.loads(synthesize("--json"))["files"]["texts"]["dropped"]


def test_a_server_whose_switch_for_thinking_is_reasoning_effort_is_told_so(synthesize, generator):
    generator.special = lambda request: request.get("reasoning_effort") != "none" and completion("length", content="")
    assert not json.loads(synthesize("--json"))["files"]["texts"]["dropped"]
    assert len(generator.asked) - len(generator.answered) <= 3  # Those that were on their way.


def test_a_server_that_takes_no_max_tokens_and_no_temperature_is_asked_without(synthesize, generator):
    def strict(request):
        if "max_tokens" in request:
            return refusal("'max_tokens' is not supported with this model. Use 'max_completion_tokens' instead.")
        assert request["max_completion_tokens"]
        return "temperature" in request and refusal("'temperature' does not support 0.7 with this model.")

    generator.special = strict
    assert not json.loads(synthesize("--json"))["files"]["texts"]["dropped"]
    assert len(generator.asked) - len(generator.answered) <= 6


def test_a_passage_that_the_server_refuses_is_named_and_the_rest_goes_on(synthesize, generator, texts):
    generator.special = lambda request: "Vexley" in request["messages"][-1]["content"] and refusal("content filter")
    warnings = json.loads(synthesize("--json"))["warnings"]
    assert any("pump.txt" in warning and "content filter" in warning for warning in warnings)
    assert len({row["source"] for row in texts()}) == 2


def test_it_fails_if_most_passages_get_no_text_and_only_those_are_asked_again(synthesize, generator, texts):
    useless = completion("stop", content="something wholly different here")
    generator.special = lambda request: "Vexley" not in request["messages"][-1]["content"] and useless
    assert "2 of 3 passages" in synthesize(status=1)
    generator.special = None
    synthesize()
    assert len({row["source"] for row in texts()}) == 3
    assert len(set(generator.answered)) == len(generator.answered)


def test_useless_replies_that_an_earlier_release_stored_are_asked_again(synthesize, generator, texts, monkeypatch):
    generator.faults = repeat("something wholly different here")
    with monkeypatch.context() as patch:
        patch.setattr(Page, "forget", lambda self, requests: 0)
        patch.setattr("regraft.stages.synthesize.tasks._TRIAL_REPLIES", 10**6)
        synthesize(status=1)
    generator.faults = iter(())
    synthesize()
    assert len({row["source"] for row in texts()}) == 3


def test_that_no_question_is_usable_is_said_before_any_text_is_written(synthesize, generator):
    generator.faults = repeat("The ferry has a captain.")
    assert "evaluate.questions" in synthesize("--set=evaluate={}", status=1)
    assert {prompt.split()[0] for prompt, _ in generator.asked} == {"ask"}


@pytest.mark.parametrize(
    "reply",
    [
        f"Sure! Here is the text in other words:\n\n{FACT}",
        f"Certainly, I can do that. Here's a rewritten version.\n{FACT} Let me know if you need more!",
        f"**Rewritten text:** {FACT}",
        f"```text\n{FACT}\n```",
        f"<think>Brandt?</think>\nSay it again.\n{FACT}",
    ],
)
def test_what_a_chat_model_puts_around_a_text_is_taken_off(reply):
    assert cleaned(Reply(reply, True), "Say it again.", "Brandt steers the ferry.").text == FACT


def test_a_passages_own_opening_is_left():
    text = "Here is the rule: ferries wait."
    assert cleaned(Reply(text, True), "Say it again.", f"{text} They are slow.").text == text


def test_a_refusal_that_quotes_the_fact_and_an_echoed_prompt_are_dropped(synthesize, generator, texts):
    def chatty(request):
        prompt = request["messages"][-1]["content"]
        passage, _, instruction = prompt.removeprefix("write ").partition("\n")
        replies = [f"I'm sorry, but {passage}", f"{passage} {instruction.lower()}", None]
        return (reply := replies[request["seed"] % 3]) and completion("stop", content=reply)

    generator.special = chatty
    prompts = '--set=synthesize.prompts=["write {passage}\\nSay it in the same way."]'
    dropped = json.loads(synthesize(prompts, "--json"))["files"]["texts"]["dropped"]
    assert {"the model declined", "repeats the prompt"} <= dropped.keys()
    assert not any("sorry" in row["text"] or "say it in the same way" in row["text"] for row in texts())


def test_a_stage_that_is_done_reads_no_reply_until_something_changes(synthesize, documents, tmp_path, texts):
    first = json.loads(synthesize("--json"))
    (tmp_path / "out" / JOURNAL).rename(tmp_path / "aside")
    again = json.loads(synthesize("--json"))
    assert (again["asked"], again["files"]["texts"]["kept"]) == (0, first["files"]["texts"]["kept"])
    (documents / "pump.txt").write_text((documents / "pump.txt").read_text().replace("diesel", "petrol"))
    assert json.loads(synthesize("--json"))["asked"]
    assert any("petrol" in row["text"] for row in texts())


def with_server(command, port):
    endpoint = {"url": f"http://127.0.0.1:{port}/v1", "start": command, "start_in": str(REPOSITORY)}
    return f"--set=synthesize.endpoint={json.dumps(endpoint)}"


def test_the_configs_server_is_started_and_stopped_and_not_started_again(synthesize, texts, tmp_path):
    port = free_port()
    flag = with_server(f"UNUSED=1 {shlex.join([sys.executable, '-c', SERVER, str(port)])}", port)
    synthesize(flag)
    assert texts()
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection(("127.0.0.1", port))
    (tmp_path / "out/logs/server.log").unlink()
    synthesize(flag, "--set=synthesize.times=4")
    assert not (tmp_path / "out/logs/server.log").exists()


def test_a_server_that_cannot_start_is_a_failure_with_its_cause(cli, arguments, synthesize, generator):
    port = free_port()
    assert "no such model" in synthesize(with_server("sh -c 'echo no such model; exit 3'", port), status=1)
    assert "start_seconds" in synthesize(
        with_server("sleep 60", port), "--set=synthesize.endpoint.start_seconds=0.3", status=1
    )
    assert "answers already" in synthesize("--set=synthesize.endpoint.start=sleep 60", status=1)
    assert "no-such-server" in cli("preflight", *arguments, with_server("no-such-server --port 1", port), status=1)
    assert "sk-12345678" not in synthesize(with_server("vllm serve --api-key sk-12345678", port), status=2)
