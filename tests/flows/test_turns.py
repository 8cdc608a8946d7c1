"""The stages take turns on the GPUs. NVML is a stand-in, and whatever is sent to a GPU is noted and runs on the CPU."""

import json
import os
from dataclasses import replace

import pytest
import torch

from regraft.core.errors import InputError, TransientError
from regraft.core.process.pool import InProcessPool
from regraft.inference.chat import Request
from regraft.inference.devices import choose_device
from regraft.inference.local import LocalChatModel
from regraft.inference.models import Loader
from regraft.run.scores import read_scores
from regraft.train.launch.session import Session
from tests.support import generator
from tests.support.commands import REPOSITORY

EIGHT_BILLION = 8 * 10**9


@pytest.fixture
def turns(gpus, monkeypatch):
    """Takes the cards of a machine, and returns a list that gets the device of each model that is loaded."""
    loaded, call = [], InProcessPool.call

    def with_cards(*cards):
        def placed(loader, model):
            loaded.append(loader.device)
            gpus(*({**card, "busy": True, "free": 1} for card in cards))
            return model.eval()

        def as_a_child(*arguments, **options):
            try:
                return call(*arguments, **options)
            finally:  # A child's cards are free once it has ended.
                os.environ.pop("CUDA_VISIBLE_DEVICES", None)
                gpus(*cards)

        def on_the_cpu(job, *rest):
            changes = {"device": "cpu", "processes": 1, "strategy": "single", "mixed_precision": "no"}
            return Trainer(replace(job, train=job.train.model_copy(update=changes)), *rest)

        gpus(*cards)
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(len(cards)))))
        monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
        monkeypatch.setattr("regraft.tasks.preflight.checks.check_environment", lambda *_: ())  # It computes on CUDA.
        monkeypatch.setattr(Loader, "_placed", placed)
        monkeypatch.setattr(InProcessPool, "call", as_a_child)
        monkeypatch.setattr("regraft.tasks.training.Session", on_the_cpu)
        return loaded

    class Trainer(Session):
        def train(self):
            loaded.append("training starts")
            outcome = super().train()
            loaded.append("training ends")
            return outcome

    return with_cards


@pytest.mark.full
@pytest.mark.parametrize(
    ("name", "cards"), [("documents-24gb", [{"total": 24}]), ("documents-8b", [{"total": 80}] * 8)], ids=["1", "8"]
)
def test_no_stage_of_a_shipped_config_runs_a_model_on_the_cpu(flow_here, turns, family, tmp_path, name, cards):
    generator.write_corpus_for_any_generator(tmp_path / "corpus.jsonl")
    questions = [{"question": f"w{number} w2?", "answer": "w3"} for number in range(4)]
    (tmp_path / "questions.jsonl").write_text("\n".join(map(json.dumps, questions)))
    settings = {"model.base": family.base, "model.instruct": family.instruct, "output_dir": tmp_path / "out"}
    settings |= {"data.train": tmp_path / "corpus.jsonl", "data.max_length": 16, "train.args.max_steps": 8}
    settings |= {"synthesize.times": 3, "synthesize.min_overlap": 0, "synthesize.max_new_tokens": 30}
    settings |= {"evaluate": "{quick: true, gate: {}}", "evaluate.questions": tmp_path / "questions.jsonl"}
    settings |= {"tune": "{trials: 2, keep: 0, keep_gain: 0}", "preflight.only_warn": "[host-memory]"}
    loaded = turns(*cards)
    with generator.serving() as server:
        settings |= (
            {"synthesize.endpoint.url": server.url, "synthesize.endpoint.start": "null"} if len(cards) > 1 else {}
        )
        flags = [f"--set={key}={value}" for key, value in settings.items()]
        flow_here("run", REPOSITORY / f"configs/{name}.yaml", *flags, *generator.PROMPTS)
    start = loaded.index("training starts")
    assert loaded[: start + 2] == ["cuda"] * (1 if len(cards) > 1 else 2) + ["training starts", "training ends"]
    assert set(loaded[start + 2 :]) == {"cuda"}
    assert read_scores(tmp_path / "out", "tuned").dtype == "bfloat16"


def test_a_process_gets_its_own_card_again(turns, gpus):
    turns({"total": 24})
    assert choose_device("auto", EIGHT_BILLION) == "cuda"
    gpus({"total": 24, "free": 6, "busy": True})
    assert choose_device("auto", EIGHT_BILLION) == "cuda"


def test_a_large_model_runs_on_the_cpu_only_if_that_is_asked_for(turns, monkeypatch):
    monkeypatch.setattr("regraft.inference.devices.LARGE", 1000)
    turns({"total": 24, "busy": True})
    with pytest.raises(TransientError, match="--device"):
        choose_device("auto", 2000)
    with pytest.raises(InputError, match="--device"):
        choose_device("auto", 2 * EIGHT_BILLION)
    assert (choose_device("cpu", 2000), choose_device("auto", 1000)) == ("cpu", "cpu")


def test_replies_go_on_in_smaller_batches_when_memory_runs_out(family):
    def limited(model, arguments, options):
        if "slots" in options and options["slots"]._size > most:
            raise torch.OutOfMemoryError

    candidate = Loader("cpu").from_folder(family.instruct)
    requests = [Request((f"w{number}",), None, 4, 0) for number in range(10)]
    expected, most = dict(LocalChatModel("model", candidate, 8).replies(requests)), 3
    candidate.model.register_forward_pre_hook(limited, with_kwargs=True)
    replies = list(LocalChatModel("model", candidate, 8).replies(requests))
    assert (len(replies), dict(replies)) == (10, expected)
    most = 0
    with pytest.raises(InputError):
        list(LocalChatModel("model", candidate, 8).replies(requests))
