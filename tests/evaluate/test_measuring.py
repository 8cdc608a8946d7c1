import json
import os
import shutil

import pytest
import torch

from regraft import graft_checkpoint
from regraft.core.errors import TransientError
from regraft.graft.options import GraftOptions
from regraft.graft.plan import plan_graft
from regraft.graft.settings import SearchSettings
from regraft.graft.sources import ResidualSource, Source
from regraft.inference.chat import greedy_replies
from regraft.inference.devices import SEVERAL_GPUS, choose_device
from regraft.inference.local import LocalChatModel
from regraft.inference.models import Candidate, Loader
from regraft.run import ranking
from regraft.run.ranking import Contender
from regraft.run.scores import Measure, read_scores
from regraft.stages.evaluate import intervals
from regraft.stages.evaluate import metrics as listed
from regraft.stages.evaluate.prompts import PROMPTS
from regraft.stages.evaluate.settings import Gate
from regraft.stages.evaluate.verdicts import gate_failures
from regraft.stages.tune.scale import winning_scale
from tests.support.models import (
    END_OF_TURN,
    SPECIAL,
    add_checkpoint,
    assert_same,
    build,
    edit_json,
    load_whole,
    save,
    tokenizer,
    use_architecture,
)


@pytest.fixture
def evaluate(cli):
    def run(*arguments):
        output = cli("evaluate", *arguments, "--json", "--device", "cpu")
        return json.JSONDecoder().raw_decode(output)[0]

    return run


def saying_w7(folder, then_stop):
    """A model that follows any token with w7, and w7 with the end of its turn or with itself."""
    model, word = build(), len(SPECIAL) + 7
    with torch.no_grad():
        for name, weight in model.named_parameters():
            weight.mul_("norm" in name)
        model.model.embed_tokens.weight.copy_(torch.eye(32))
        model.lm_head.weight[word] = 1
        model.lm_head.weight[END_OF_TURN, word] = 2 * then_stop
    return save(model, folder, tokenizer(chat=True))


@pytest.mark.full
def test_the_loss_is_transformers_own_and_a_model_without_a_template_borrows_one(evaluate, family, tmp_path):
    text = " ".join(f"w{number % 26}" for number in range(40))
    (tmp_path / "domain.txt").write_text(text)
    base, instruct = evaluate(family.base, family.instruct, "--domain", tmp_path / "domain.txt", "--quick")
    tokens = torch.tensor([tokenizer().encode(text)])
    assert base["metrics"]["domain_loss"]["value"] == pytest.approx(
        load_whole(family.base)(tokens, labels=tokens).loss.item()
    )
    assert base["metrics"]["domain_loss"]["low"] < base["metrics"]["domain_loss"]["high"]
    assert (
        base["metrics"].keys() == instruct["metrics"].keys() == {"domain_loss", "general_loss", "instructions", "stops"}
    )
    assert evaluate(family.base, "--quick")[0]["metrics"].keys() == {"general_loss"}


def test_questions_and_stops_are_counted(evaluate, tmp_path):
    answers = ["W7", ["w1", "w7"], "w", 7]
    (tmp_path / "q.jsonl").write_text("\n".join(json.dumps({"question": "w2", "answer": each}) for each in answers))
    models = [saying_w7(tmp_path / str(stops), stops) for stops in (True, False)]
    stopping, rambling = evaluate(*models, "--questions", tmp_path / "q.jsonl", "--quick")
    assert [each["metrics"]["stops"]["value"] for each in (stopping, rambling)] == [1, 0]
    assert stopping["metrics"]["questions"]["value"] == 0.5
    assert stopping["samples"][0] == {"prompt": "w2", "reply": "w7", "passed": True}


@pytest.mark.full
def test_batching_changes_no_reply_and_a_second_run_no_figure(evaluate, family):
    alone, together = (evaluate(family.instruct, "--quick", "--set", f"evaluate.batch_size={size}") for size in (1, 40))
    assert alone == together


@pytest.mark.parametrize("line", ['{"question": "a"}', '{"question": "a", "answer": ""}', "not JSON"])
def test_a_bad_question_is_named_by_its_line(cli, family, tmp_path, line):
    (tmp_path / "q.jsonl").write_text('{"question": "a", "answer": 1}\n' + line)
    assert "q.jsonl, line 2" in cli("evaluate", family.instruct, "--questions", tmp_path / "q.jsonl", status=1)


RIGHT_REPLIES = [
    *("Paris.", "It is 5.", "Cold", "Yes, it is.", "Ada", "1. Fig\n2. Plum\n3. Pear", "- Leek\n- Kale"),
    *("Oslo, Lima, Pune", '```json\n{"name": "x"}\n```', "def add_numbers(a, b):", "The garden is dry."),
    *("A small pet.", "It is a mountain that erupts.", "They bring rest.", "Today the sea is calm.", "Hello, friend!"),
    *("GOOD MORNING", "big news", "Do you like it?", "Dear Anna, thank you."),
]


def test_each_kind_of_prompt_can_be_followed_and_can_be_failed():
    assert len({prompt.text for prompt in PROMPTS}) >= 100
    for prompt, reply in zip(PROMPTS, RIGHT_REPLIES, strict=False):
        assert prompt.is_followed_by(reply), prompt.text
    for prompt in PROMPTS:
        for reply in ("", prompt.text, "Well, this and that went on. " * 12):
            assert not prompt.is_followed_by(reply), (prompt.text, reply)


def test_intervals():
    half = intervals.share([True, False] * 50)
    assert (half.low, half.high) == pytest.approx((0.4038, 0.5962), abs=1e-4)
    loss = intervals.mean_loss([(20, 10), (40, 10)] * 50, seed=0)
    assert (loss.low, loss.value, loss.high) == pytest.approx((2.8, 3, 3.2), abs=0.03)


def test_the_gate():
    def metrics(**values):
        return {name: Measure(value=value, low=value, high=value) for name, value in values.items()}

    ours, instruct = metrics(instructions=0.4, general_loss=3.0), metrics(instructions=0.5, general_loss=2.9)
    assert gate_failures(None, ours, instruct) == []
    assert len(gate_failures(None, metrics(instructions=0.1, general_loss=9), instruct)) == 2
    gate = Gate(min={"stops": 0.5}, max={"general_loss": 3}, min_of_instruct={"instructions": 0.9})
    assert gate_failures(gate, ours, instruct) == [
        "stops was not measured",
        "instructions is 0.400, below 0.450 (0.9 times the instruct model's)",
    ]


def test_the_winning_scale_has_the_lowest_loss_of_those_that_still_chat():
    figures = [(0.5, 2.0, 0.2, 0.0), (0.75, 2.1, 0.6, 0.1), (0.9, 2.2, 0.58, 0.8), (1.0, 2.3, 0.6, 0.8)]
    names = ("domain_loss", "instructions", "stops")
    curve = {scale: Contender(dict(zip(names, values, strict=True)), (), scale < 1) for scale, *values in figures}
    instruct = {"domain_loss": 2.35, "instructions": 0.9, "stops": 0.9}
    assert winning_scale(curve, instruct, SearchSettings()) == 0.9
    assert winning_scale(curve, instruct, SearchSettings(keep=1)) == 1.0
    assert winning_scale(curve, instruct, SearchSettings(keeping=["instructions"])) == 0.75


def test_a_scale_that_chats_because_it_has_forgotten_wins_only_by_a_rule_of_the_users():
    curve = {1: Contender({"questions": 0.9, "stops": 0.8}), 1.1: Contender({"questions": 0.1, "stops": 0.9})}
    assert winning_scale(curve, {"questions": 0}, SearchSettings()) == 1
    assert winning_scale(curve, {"questions": 0}, SearchSettings(metric="questions")) == 1.1


def test_a_graft_in_memory_is_the_one_that_is_written(family, tmp_path):
    use_architecture(family, build("mixtral", num_local_experts=3, tie_word_embeddings=True))
    options = GraftOptions(scale=0.7)
    plan = plan_graft(
        Source.locate(family.checkpoint), ResidualSource.locate(None, *family.pair.values(), options), options
    )
    graft_checkpoint(family.checkpoint, tmp_path / "out", **family.pair, scale=0.7)
    model = Loader("cpu").from_plan(plan).model
    assert_same(model.state_dict(), load_whole(tmp_path / "out").float().state_dict())
    assert model.generation_config.eos_token_id == [2, END_OF_TURN]


def test_scoring_takes_no_gpu_of_the_trainers_and_no_memory_that_is_not_there(gpus, monkeypatch):
    gpus({"total": 80, "busy": True}, {"total": 80}, {"total": 80})
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0,1,2")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    assert choose_device("auto", 1000, {"GPU-11aabbcc", "GPU-22aabbcc"}) == "cpu"
    assert choose_device("auto", 1000, {"GPU-11aabbcc"}) == "cuda"
    assert os.environ["CUDA_VISIBLE_DEVICES"] == "GPU-22aabbcc"
    with pytest.raises(TransientError):
        choose_device("cpu", 10**13)


def test_a_model_spans_the_idle_gpus_that_it_needs_in_its_dtype(gpus, monkeypatch):
    gpus({"total": 150, "free": 40}, {"total": 80}, {"total": 80}, {"total": 80})
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    for dtype, device, chosen in (
        (None, "cuda", "GPU-11aabbcc"),
        ("float32", SEVERAL_GPUS, "GPU-11aabbcc,GPU-22aabbcc"),
    ):
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0,1,2,3")
        assert (choose_device("auto", 25 * 10**9, (), dtype), os.environ["CUDA_VISIBLE_DEVICES"]) == (device, chosen)


def test_a_runs_grafts_are_all_scored_in_the_dtype_of_its_first_scores(merge, root, family):
    merge(evaluate={"quick": True, "gate": {}})
    assert read_scores(root, "checkpoint-9").dtype == "float32"
    for path in (root / ".regraft/scores-v1").iterdir():  # As if a GPU had been idle then.
        edit_json(path, dtype="bfloat16")
    add_checkpoint(root, family, 200)
    merge(evaluate={"quick": True, "gate": {}})
    assert read_scores(root, "checkpoint-200").dtype == "bfloat16"
    assert Loader(SEVERAL_GPUS, dtype="float32").from_folder(family.base).model.dtype == torch.float32


@pytest.mark.full
def test_a_harness_task_becomes_a_metric_and_can_go_through_the_chat_template(evaluate, cli, tmp_path):
    (tmp_path / "rows.jsonl").write_text("\n".join(json.dumps({"label": label}) for label in (1, 1, 1, 0)))
    task = {"task": "sevens", "dataset_path": "json", "dataset_kwargs": {"data_files": str(tmp_path / "rows.jsonl")}}
    task |= {"test_split": "train", "output_type": "multiple_choice", "doc_to_text": "w1 w2", "doc_to_target": "label"}
    task |= {"doc_to_choice": ["w3", "w7"], "metric_list": [{"metric": "acc"}]}
    (tmp_path / "sevens.yaml").write_text(json.dumps(task))
    settings = json.dumps({"tasks": ["sevens"], "tasks_path": str(tmp_path), "quick": True})
    (scores,) = evaluate(saying_w7(tmp_path / "model", True), "--set", f"evaluate={settings}")
    assert scores["metrics"]["sevens/acc"]["value"] == 0.75
    shutil.copytree(tmp_path / "model", tmp_path / "refusing")
    (tmp_path / "refusing/chat_template.jinja").write_text(
        "{% if 'w1 w2' in messages[-1].content %}{{ raise_exception('it went through me') }}{% endif %}w1"
    )
    flags = ["--set", f"evaluate={settings}", "--set", "evaluate.tasks_chat_template=true"]
    assert "it went through me" in cli("evaluate", tmp_path / "refusing", *flags, status=1)


class Drift(listed.Metric):
    """The sum of the squares of the weights. Its name does not say that lower is better."""

    name = "drift"
    higher_is_better = False
    needs = "weights"

    def measure(self, subject):
        value = sum(weight.square().sum().item() for weight in subject.candidate.model.parameters())
        return Measure(value=value, low=value, high=value)


def test_a_metric_that_is_one_class_in_the_list_is_measured_gated_and_ranked(merge, root, monkeypatch):
    monkeypatch.setattr(listed, "METRICS", [*listed.METRICS, Drift()])
    monkeypatch.setattr(ranking, "_declared_directions", {})
    listed.declare_directions()
    merge(evaluate={"quick": True, "gate": {"max": {"drift": 1e9}}, "best_by": "drift"})
    drift = {path.name: read_scores(root, path.name).metrics["drift"].value for path in root.glob("checkpoint-*")}
    assert min(drift.values()) < max(drift.values())
    assert (root / "best").resolve().parent.name == min(drift, key=drift.get)


def test_a_reply_that_is_cut_off_in_reasoning_that_the_template_opened_is_still_thinking(tmp_path):
    words = tokenizer(chat=True)
    words.add_tokens(["<think>"])
    words.chat_template += "<think>"
    candidate = Candidate("thinker", build(vocab_size=33).eval(), words)
    candidate.model.lm_head.weight.data.zero_()  # It then never ends a reply.
    assert greedy_replies(LocalChatModel("thinker", candidate), ["w1"], 3)[0].is_still_thinking
