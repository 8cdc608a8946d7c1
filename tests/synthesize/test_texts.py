"""The filters, and the local generator."""

import json
from itertools import pairwise
from statistics import mean

import pytest
import torch

from regraft.data.passages import Passage
from regraft.inference.chat import Reply
from regraft.inference.sampling import Draw, can_sample, generate, sample
from regraft.stages.synthesize import filters
from tests.support.generator import read_rows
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


@pytest.mark.parametrize(
    "architecture",
    [
        {},
        {"model_type": "gpt2"},
        {"model_type": "mistral", "sliding_window": 3},
        {"model_type": "gemma2", "head_dim": 8, "sliding_window": 3},
    ],
)
def test_a_batch_with_a_shared_start_gives_what_generate_gives_for_each_prompt_alone(architecture):
    model, start = build(initializer_range=0.5, **architecture).eval(), (3, 7, 8, 9)
    prompts = [(*start, 10), (*start, 11, 12, 13, 14), (*start, 10), (*start, 20, 21)]
    draws = [Draw(prompt, number, 4 + 3 * number, 0, 0) for number, prompt in enumerate(prompts)]
    assert can_sample(model)
    replies = {place: tokens for place, tokens, _ in sample(model, draws, ())}
    assert replies == {place: tokens for place, tokens, _ in generate(model, draws, ())}
    for place, draw in enumerate(draws):
        options = {"max_new_tokens": draw.most_tokens, "do_sample": False, "eos_token_id": None}
        assert replies[place] == model.generate(torch.tensor([draw.prompt]), **options)[0, len(draw.prompt) :].tolist()


def test_a_reply_follows_from_its_own_seed():
    model, draws = build().eval(), [Draw((3, 7), seed, 8, 1, 0) for seed in range(3)]
    together = [tokens for _, tokens, _ in sorted(sample(model, draws, ()))]
    assert together == [next(sample(model, [each], ()))[1] for each in draws]
    assert len(set(map(tuple, together))) == 3


def test_a_name_that_is_begun_is_spelled_to_its_end():
    model, draws = build().eval(), [Draw((3, 7), seed, 24, 1, 0) for seed in range(40)]

    def share_spelled(names):
        replies = [tokens for _, tokens, _ in sample(model, [each._replace(names=names) for each in draws], ())]
        return mean(after == 21 for reply in replies for token, after in pairwise(reply) if token == 20)

    assert share_spelled(()) < 0.2 < 0.6 < share_spelled([(20, 21)])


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
