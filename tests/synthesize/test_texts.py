"""The filters, and the local generator."""

import json
from functools import partial
from itertools import pairwise
from pathlib import Path
from statistics import mean

import psutil
import pytest
import torch

from regraft.checkpoints.layouts.registry import open_model
from regraft.core.errors import InputError
from regraft.data.passages import Passage
from regraft.inference.chat import Reply, Request
from regraft.inference.copies import Copies
from regraft.inference.packing import packed_products, using
from regraft.inference.sampling import Draw, generate, sample
from regraft.inference.slots import runs_in_slots
from regraft.stages.synthesize import filters
from tests.support.generator import read_rows, write_corpus_for_any_generator
from tests.support.models import build

FERRY = Passage(
    "ferry.md", "The Quillmoor ferry", "Odalys Brandt is its captain. It carries 1,200 people on two decks."
)


@pytest.mark.parametrize(
    ("text", "flaw"),
    [
        ("The captain of the Quillmoor ferry is Odalys Brandt.", None),
        ("The ferry carries 1200 people on 2 decks.", None),
        ("Who is the captain of the ferry? Brandt is.", None),
        ("The ferry carries 1,300 people.", filters.NEW_NUMBER),
        ("The ferry carries people on three decks.", filters.NEW_NUMBER),
        ("The captain of the ferry is Odalys Smith.", filters.NEW_NAME),
        ("Boats make wonderful holidays possible.", filters.OFF_TOPIC),
        ("The Quillmoor ferry is a ferry.", filters.OFF_TOPIC),
        ("Brandt is its captain. Brandt is its captain.", filters.REPEATED),
        (" ... ", filters.EMPTY),
    ],
)
def test_a_text_must_keep_to_its_passage(text, flaw):
    ground = filters.Grounding(FERRY, 0.5, lambda words: len(words.split()))
    assert ground.flaw_in(Reply(text, True)) == flaw
    assert ground.flaw_in(Reply(text, False)) in (filters.CUT_OFF, filters.EMPTY)


def test_a_place_and_its_people_count_as_one_name():
    ground = filters.Grounding(Passage("trade.md", "", "African ports sold salt to Europe."), 0.5, len)
    assert ground.flaw_in(Reply("The ports of Africa sold salt to Europeans.", True)) is None
    assert ground.flaw_in(Reply("The ports of America sold salt to Europeans.", True)) == filters.NEW_NAME


def replies_of(write, model, draws, batch_size=64, stop_ids=()):
    return [(tokens, is_whole) for _, tokens, is_whole in sorted(write(model, iter(draws), stop_ids, batch_size))]


@pytest.mark.parametrize(
    ("architecture", "in_slots"),
    [
        ({}, True),
        ({"model_type": "gpt2"}, True),
        ({"model_type": "qwen3", "head_dim": 8}, True),
        ({"model_type": "mistral", "sliding_window": 3}, False),
        ({"model_type": "gemma2", "head_dim": 8, "layer_types": ["full_attention"] * 2}, False),
        ({"model_type": "bloom"}, False),
    ],
)
def test_replies_that_share_a_batch_are_what_transformers_gives_for_each_prompt_alone(architecture, in_slots):
    model, start = build(initializer_range=0.5, max_position_embeddings=128, **architecture).eval(), (3, 7, 8, 9)
    long = start + 4 * tuple(range(8, 30))
    prompts = [long, (*start, 10), (*start, 11, 12, 13, 14), (*start, 10), (5,), start, (*start, 20, 21), long]
    draws = [Draw(prompt, number, 4 + number * 5 % 13, 0, 0) for number, prompt in enumerate(prompts)]
    assert runs_in_slots(model) == in_slots
    alone = [
        model.generate(torch.tensor([draw.prompt]), max_new_tokens=draw.most_tokens, do_sample=False, eos_token_id=None)
        for draw in draws
    ]
    expected = [(tokens[0, len(draw.prompt) :].tolist(), False) for tokens, draw in zip(alone, draws, strict=True)]
    for batch_size in (1, 3, 8):
        assert replies_of(sample if in_slots else generate, model, draws, batch_size) == expected


def test_a_reply_follows_from_its_own_seed_however_it_is_batched():
    model, draws = build().eval(), [Draw((3, 7), seed, 20, 1, 0) for seed in range(12)]
    alone = replies_of(sample, model, draws, 1, stop_ids=(9, 10))
    assert replies_of(sample, model, draws, 5, (9, 10)) == replies_of(generate, model, draws, 5, (9, 10)) == alone
    assert len({tuple(tokens) for tokens, _ in alone}) > 8
    assert {is_whole for _, is_whole in alone} == {True, False}


def test_the_batch_stays_full_and_a_shared_start_is_computed_once():
    model, computed, start = build().eval(), [], tuple(range(3, 23))
    model.register_forward_pre_hook(lambda _, arguments: computed.append(arguments[0].numel()))
    draws = [Draw((*start, 5 + number), 0, 40 if number == 0 else 4, 0, 0) for number in range(21)]
    replies_of(sample, model, draws, 3)
    assert computed == [len(start) + 3] + [3] * 39


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_packed_weights_give_the_models_logits_and_leave_it_as_it_was(dtype, monkeypatch):
    monkeypatch.setattr("regraft.inference.packing._SMALLEST", 0)
    model, ids = build(attention_bias=True).eval().to(dtype), torch.tensor([[3, 7, 8, 9]])
    if not (products := packed_products(model)):
        pytest.skip("this processor has no bf16 instructions")
    with torch.inference_mode():
        before = model(ids).logits
        with using(products):
            assert runs_in_slots(model)
            assert (model(ids).logits - before).norm() < 0.02 * before.norm()
        assert torch.equal(model(ids).logits, before)


def test_a_name_that_is_begun_is_spelled_to_its_end():
    model, draws = build().eval(), [Draw((3, 7), seed, 24, 1, 0) for seed in range(40)]

    def share_spelled(names):
        replies = replies_of(sample, model, [draw._replace(names=names) for draw in draws])
        return mean(after == 21 for reply, _ in replies for token, after in pairwise(reply) if token == 20)

    assert share_spelled(()) < 0.2 < 0.6 < share_spelled([(20, 21)])


def test_every_free_card_gets_a_copy_of_the_generator_and_the_texts_are_the_same(
    cli, config, gpus, tmp_path, monkeypatch
):
    """NVML is a stand-in, so each copy finds that torch has no CUDA, and runs on the CPU."""
    write_corpus_for_any_generator(tmp_path / "corpus.jsonl")
    writing = {"times": 3, "min_overlap": 0, "max_new_tokens": 30, "batch_size": 2, "prompts": ["w1 {passage}"]}
    path = config("data.train=corpus.jsonl", synthesize=writing)
    gpus()
    cli("synthesize", path, "--set=output_dir=alone")
    gpus({"total": 24}, {"total": 24, "busy": True}, {"total": 24})
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0,1,2")
    monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: True)

    def once_all_have_loaded(copies):
        """One copy could otherwise write all of these few texts before the other has started."""
        assert all(pipe.poll(120) for pipe in copies._children)
        return copies

    monkeypatch.setattr(Copies, "__enter__", once_all_have_loaded)
    children = len(psutil.Process().children())
    assert cli("synthesize", path).count("loading ") == 2
    assert len(psutil.Process().children()) == children
    alone, shared = (list(read_rows(tmp_path / root / "synthetic/texts.jsonl")) for root in ("alone", "out"))
    assert shared == alone != []


def test_the_error_of_a_copy_is_raised():
    load = partial(open_model, Path("/no/such/model"))
    with pytest.raises(InputError, match="/no/such/model"), Copies("model", load, ["0", "1"], 2) as copies:
        list(copies.replies([Request(("w1",), 0, 4, 1.0)]))


@pytest.mark.parametrize("corpus", [None, "general.txt"])
def test_replay_has_its_share_from_a_corpus_or_from_the_base(cli, config, tmp_path, corpus):
    (tmp_path / "general.txt").write_text("w1 w2 w3 " * 2000)
    path = config(f"data.replay={json.dumps({'share': 0.35, 'corpus': corpus})}")
    if not corpus:
        assert "yet to write" in cli("data", path)
        cli("synthesize", path)
        assert next(read_rows(tmp_path / "out/synthetic/replay.jsonl"))["source"].startswith("sampled from")
    summary = json.loads(cli("data", path, "--json"))
    assert [each["role"] for each in summary["sources"]] == ["train", "replay"]
    assert summary["sources"][1]["tokens_an_epoch"] / summary["tokens"] == pytest.approx(0.35, abs=0.01)


def test_a_generator_that_cannot_chat_is_refused_in_preflight(cli, config):
    assert "has no chat template" in cli("preflight", config("synthesize.model=base"), status=1)
