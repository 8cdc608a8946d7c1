import json
from itertools import chain, repeat

import pytest

from regraft.core.process.ports import free_port
from regraft.data.wording import words
from regraft.stages.synthesize.journal import JOURNAL
from tests.support import api
from tests.support.commands import REPOSITORY, wait_until
from tests.support.generator import completion, read_rows
from tests.support.models import load_whole

KEY = "sk-only-for-the-stand-in"


@pytest.fixture
def texts(tmp_path):
    return lambda root="out", name="texts": list(read_rows(tmp_path / root / f"synthetic/{name}.jsonl"))


@pytest.fixture
def synthesize(cli, arguments):
    return lambda *more, **options: cli("synthesize", *arguments, *more, **options)


def test_each_passage_gets_its_share_of_the_budget_with_its_source(synthesize, texts, documents, generator):
    report = json.loads(synthesize("--json"))
    assert 0.8 * report["budget"] <= report["files"]["texts"]["tokens"] <= report["budget"]
    assert report["budget"] == 8 * report["source_tokens"]
    assert {row["source"] for row in texts()} == {str(path) for path in documents.rglob("*.*")}
    assert all({*words(row["title"])} <= {*words(row["text"])} for row in texts())
    assert len({row["text"] for row in texts()}) == report["files"]["texts"]["kept"]
    assert 1 < generator.most_at_once <= 3
    assert json.loads(synthesize("--json", "--set=synthesize.min_tokens=900"))["budget"] == 900 > report["budget"]
    assert (
        json.loads(synthesize("--json", "--set=synthesize={times: null, tokens: 99}"))["files"]["texts"]["tokens"] <= 99
    )


def test_it_is_seeded_and_redone_only_for_what_changed(synthesize, texts, documents, generator):
    synthesize("--set=output_dir=again")
    synthesize("--set=output_dir=other", "--set=synthesize.seed=1")
    synthesize()
    assert (first := texts()) == texts("again") != texts("other")
    generator.asked.clear()
    assert json.loads(synthesize("--json"))["asked"] == 0
    assert not generator.asked

    (documents / "pump.txt").write_text("Vexley\n\nThe pump of Vexley now burns only petrol.\n")
    (documents / "more/goat.md").unlink()
    synthesize()
    assert {"petrol" in prompt for prompt, _ in generator.asked} == {True}
    assert [row for row in texts() if row["title"] != "Vexley"] == [row for row in first if row["title"] == "Quillmoor"]
    assert not any("diesel" in row["text"] for row in texts())


def test_it_says_what_will_be_sent_before_it_sends(synthesize, generator):
    announced = next(line for line in synthesize("--dry-run").splitlines() if f"will go to {generator.url}" in line)
    assert not generator.asked
    synthesize()
    sent = sum(len(prompt.split()) for prompt, _ in generator.asked)  # A word is a token here.
    assert int(announced.split("about ")[1].split()[0]) == pytest.approx(sent, rel=0.2)


def test_unfit_replies_are_dropped_and_counted_by_cause(synthesize, texts, generator):
    generator.faults = iter(["the herd numbers 99", "the ferry of Zanzibar", "something wholly different here", ""])
    dropped = json.loads(synthesize("--json"))["files"]["texts"]["dropped"]
    causes = (
        "a number that is not in its passage",
        "a name that is not in its passage",
        "far from its passage",
        "empty",
    )
    assert dropped == dict.fromkeys(causes, 1)
    assert not any(word in row["text"] for row in texts() for word in ("99", "Zanzibar", "wholly"))


@pytest.mark.parametrize("fault", [429, 500, "hang"])
def test_a_passing_fault_is_retried_and_changes_nothing(synthesize, texts, generator, fault):
    synthesize("--set=output_dir=calm")
    generator.answered.clear()
    generator.faults = iter([None, fault, None, fault])
    synthesize()
    assert texts() == texts("calm")
    assert len(set(generator.answered)) == len(generator.answered)


@pytest.mark.parametrize(
    ("fault", "said"),
    [(500, "failed 3 times"), (429, "failed 3 times"), (401, "MY_KEY"), (404, "Check the url")],
)
def test_a_lasting_fault_fails_and_the_rerun_asks_only_for_the_rest(
    synthesize, texts, generator, monkeypatch, tmp_path, fault, said
):
    monkeypatch.setenv("MY_KEY", KEY)
    generator.faults = chain(repeat(None, 7), repeat(fault))
    output = synthesize("--set=synthesize.endpoint.key_variable=MY_KEY", status=1)
    assert said in output
    assert generator.keys == {KEY}
    assert not (tmp_path / "out/synthetic/texts.jsonl").exists()
    assert KEY not in output + "".join(path.read_text("latin-1") for path in tmp_path.rglob("*") if path.is_file())
    generator.faults = iter(())
    synthesize()
    assert len(set(generator.answered)) == len(generator.answered) >= len(texts()) > 7


def test_a_server_that_only_gives_empty_replies_is_a_failure_that_spoils_no_rerun(synthesize, generator):
    generator.faults = repeat("")
    assert "synthesize.max_new_tokens" in synthesize(status=1)
    generator.faults = iter(())
    assert not json.loads(synthesize("--json"))["files"]["texts"]["dropped"]


def test_a_killed_command_resumes(start, arguments, synthesize, texts, generator, tmp_path):
    synthesize("--set=output_dir=calm")
    generator.asked.clear(), generator.answered.clear()
    generator.faults = chain(repeat(None, 9), repeat("hang"))
    command = start("regraft", "synthesize", *arguments, "--set=synthesize.endpoint.timeout_seconds=60")
    command.wait_until(lambda: len(replies_in(tmp_path / "out")) == 9)
    command.kill_all()
    with next((tmp_path / "out" / JOURNAL).rglob("*.jsonl")).open("a") as page:
        page.write('\n["torn')
    generator.faults = iter(())
    synthesize()
    assert texts() == texts("calm")
    assert len(set(generator.answered)) == len(generator.answered)


def replies_in(root):
    return [line for page in (root / JOURNAL).rglob("*.jsonl") for line in page.read_text().splitlines() if line]


def test_held_out_documents_get_no_text(synthesize, texts):
    synthesize("--set=data.validation_fraction=0.2")
    assert len({row["source"] for row in texts()}) == 2


def test_questions_are_labelled_and_no_text_asks_them(synthesize, texts, generator):
    asks = "The ferry of Quillmoor has the captain? Brandt"
    once = iter([completion("stop", content=asks)])
    generator.special = lambda request: "write The ferry" in request["messages"][-1]["content"] and next(once, None)
    output = synthesize("--set=evaluate={}")
    questions = texts(name="questions")
    assert {row["answer"] for row in questions} == {"Brandt", "64", "Salcedo", "diesel", "Portugal", "23"}
    assert {row["written_by"] for row in questions} == {"stand-in"}
    assert "asks one of the test's questions: 1" in output
    assert not any("?" in row["text"] for row in texts())


@pytest.mark.parametrize(
    ("setting", "said"),
    [
        ("synthesize.endpoint.url=http://me:secret@127.0.0.1/v1", "takes no password"),
        ("synthesize.endpoint.key_variable=sk-secret", "not the key itself"),
        ("synthesize.prompts=[Write something]", "{passage}"),
        ("synthesize.tokens=5", "`times` or `tokens`"),
        ("synthesize.model=instruct", "`endpoint`"),
        ("train.script=train.py", "train.script"),
    ],
)
def test_bad_settings_are_refused_with_nothing_sent(synthesize, generator, setting, said):
    output = synthesize("--set", setting, status=2)
    assert said in output
    assert "secret" not in output
    assert not generator.asked


def test_a_folder_of_the_users_own_is_not_written_into(synthesize, tmp_path):
    (own := tmp_path / "out/synthetic/texts.jsonl").parent.mkdir(parents=True)
    own.write_text("mine")
    assert f"{own.parent}: " in synthesize(status=1)
    assert own.read_text() == "mine"


def test_a_later_format_asks_for_an_upgrade(synthesize, tmp_path):
    synthesize()
    (tmp_path / "out/synthetic/report.json").write_text('{"format_version": 3}')
    assert "pgrade" in synthesize(status=1)


@pytest.mark.full
def test_the_pipeline_writes_trains_examines_and_tunes(flow, cli, server, arguments, generator, monkeypatch, tmp_path):
    more = ["--set=data.replay=0.3", "--set=tune={trials: 2, keep: 0}", "--set=evaluate={quick: true, gate: {}}"]
    more.append("--set=synthesize.endpoint.key_variable=OPENAI_API_KEY")
    root = tmp_path / "out"
    assert "synthesize: stand-in at" in cli("run", *arguments, *more, "--dry-run")
    generator.faults = repeat(500, 9)  # More than the library's own retries, so that Prefect's are needed.
    output = flow("run", *arguments, *more, env={"OPENAI_API_KEY": KEY}).finish()
    assert "synthesize is tried again" in output
    load_whole(root / "best")
    sources = {each["role"]: each for each in json.loads(cli("data", *arguments, *more, "--json"))["sources"]}
    assert sources.keys() == {"train", "synthetic", "replay"}
    report = (root / "report.html").read_text()
    for shown in ("model-written, by stand-in", "instruct+passage", "instruct+retrieval", "made_up", "ferry.md"):
        assert shown in report

    run = api.flow_run(server, root)
    wait_until(lambda: api.upstream_of(server, run, "train") == {"preflight", "synthesize"}, 30)
    tables = api.artifacts(server, run, "table")
    assert "synthesize" in {each["key"] for each in tables}
    stored = "".join(path.read_text("latin-1") for path in root.rglob("*") if path.is_file())
    assert KEY in generator.keys
    assert KEY not in json.dumps([run, tables, output, api.log_text(server, run), stored])

    scored = json.loads(cli("evaluate", root / "best", "--config", arguments[0], "--quick", "--json"))
    assert [each["model"] for each in scored[1:]] == ["instruct", "instruct+passage", "instruct+retrieval"]
    assert all("knowledge" in each["metrics"] for each in scored)


@pytest.mark.full
@pytest.mark.hub
def test_the_flow_starts_a_real_server_and_stops_it_before_training(flow, tmp_path):
    model, port = "HuggingFaceTB/SmolLM2-135M-Instruct", free_port()
    start = f"transformers serve {model} --host 127.0.0.1 --port {port} --device cpu"
    endpoint = {"url": f"http://127.0.0.1:{port}/v1", "model": model, "concurrency": 2, "start": start}
    settings = {
        "synthesize": {"model": None, "endpoint": endpoint, "times": 3, "min_tokens": 0},
        "output_dir": str(tmp_path / "out"),
    }
    settings |= {"tune": None, "evaluate": None, "data.replay": 0, "train.args.max_steps": 1}
    flags = [f"--set={key}={json.dumps(value)}" for key, value in settings.items()]
    output = flow("train", REPOSITORY / "configs/documents.yaml", *flags).finish()
    assert output.index("the server is stopped") < output.index("saved checkpoint-1")
    assert '/v1/chat/completions HTTP/1.1" 200' in (tmp_path / "out/logs/server.log").read_text()


@pytest.mark.full
@pytest.mark.hub
def test_a_real_server_is_killed_half_way_and_started_again(start, tmp_path):
    model, port, root = "HuggingFaceTB/SmolLM2-135M-Instruct", free_port(), tmp_path / "out"

    def serve():
        running = start("transformers", "serve", model, "--host", "127.0.0.1", "--port", port, "--device", "cpu")
        running.wait_for("Uvicorn running")
        return running

    endpoint = {"url": f"http://127.0.0.1:{port}/v1", "model": model, "concurrency": 2, "retries": 30}
    settings = {
        "synthesize": {"model": None, "endpoint": endpoint, "times": 2, "min_tokens": 0},
        "output_dir": str(root),
        "tune": None,
    }
    flags = [f"--set={key}={json.dumps(value)}" for key, value in (settings | {"evaluate": None}).items()]
    first = serve()
    command = start("regraft", "synthesize", REPOSITORY / "configs/documents.yaml", *flags, "--set=data.replay=0")
    command.wait_until(lambda: len(replies_in(root)) >= 8)
    first.kill_all()
    second = serve()
    command.finish()
    keys = [json.loads(line)[0] for line in replies_in(root)]
    served = [each.output.count('/v1/chat/completions HTTP/1.1" 200') for each in (first, second)]
    assert len(set(keys)) == len(keys) <= sum(served) <= len(keys) + 2  # Two may have been on their way.
    assert min(served) > 0
    assert list(read_rows(root / "synthetic/texts.jsonl"))
