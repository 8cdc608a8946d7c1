"""Which sequences of a text are scored."""

import json
import random

import datasets
import pytest

from regraft.data.encoding import Encoder
from regraft.data.settings import DataSettings
from regraft.stages.evaluate import texts
from regraft.stages.evaluate.settings import EvaluateSettings
from regraft.stages.evaluate.suite import EvalSuite
from tests.support.models import SPECIAL, WORDS, tokenizer


@pytest.fixture
def long_text(tmp_path):
    """Its first half has only the words up to w12, and its second only the others. Each is 200 samples long."""
    chance, halves = random.Random(0), [WORDS[:13]] * 200 + [WORDS[13:]] * 200
    rows = [json.dumps({"text": " ".join(chance.choices(words, k=160))}) for words in halves]
    (path := tmp_path / "long.jsonl").write_text("\n".join(rows))
    return path


def drawn(metric="domain_loss", root=None, data=None, **settings):
    suite = EvalSuite.of(EvaluateSettings(max_tokens=160, max_length=4, **settings), data, root)
    return [row["input_ids"] for row in texts.sample_of(suite.texts[metric], suite, tokenizer(), None)]


def share_of_the_second_half(sequences):
    return sum(max(each) >= len(SPECIAL) + 13 for each in sequences) / len(sequences)


@pytest.mark.parametrize("name", ["domain", "general"])
def test_all_of_a_long_text_can_be_drawn_and_the_seed_decides(long_text, name):
    first, other = (drawn(f"{name}_loss", **{name: long_text}, seed=seed) for seed in (0, 1))
    assert len(first) == 40
    assert 0.25 < share_of_the_second_half(first) < 0.75
    texts._drawn.clear()
    assert first == drawn(f"{name}_loss", **{name: long_text}) != other


def test_all_of_the_held_out_share_can_be_drawn(long_text, tmp_path):
    data = DataSettings(train=long_text, validation_fraction=0.8, max_length=4)
    assert 0.25 < share_of_the_second_half(drawn(root=tmp_path, data=data)) < 0.75


def test_a_text_of_up_to_a_hundred_samples_keeps_the_sample_that_stored_scores_have(tmp_path):
    words = random.Random(5).choices(range(26), k=100 * 160)
    (path := tmp_path / "short.txt").write_text(" ".join(f"w{word}" for word in words))
    sequences = [[len(SPECIAL) + word for word in words[start : start + 4]] for start in range(0, len(words), 4)]
    assert drawn(domain=path) == random.Random(0).sample(sequences, 40)


def test_a_run_tokenises_a_long_text_once_until_it_changes(long_text, tmp_path, monkeypatch):
    passes = []
    monkeypatch.setattr(texts, "Encoder", lambda *given, **options: passes.append(1) or Encoder(*given, **options))
    first = drawn(root=tmp_path, domain=long_text)
    texts._drawn.clear()  # Each graft is scored in a process of its own.
    assert (drawn(root=tmp_path, domain=long_text), len(passes)) == (first, 1)
    long_text.write_text(long_text.read_text().split("\n", 200)[-1])
    assert share_of_the_second_half(drawn(root=tmp_path, domain=long_text)) == 1


def test_any_file_of_a_hub_data_set_can_be_drawn_and_only_a_few_are_read(monkeypatch):
    whole = datasets.Dataset.from_dict({"text": [f"w{number} " * 4 for number in range(20)]})
    monkeypatch.setattr(datasets, "load_dataset", lambda *_, **__: whole.to_iterable_dataset(num_shards=20))
    samples = [drawn(domain="someone/corpus", seed=seed) for seed in range(30)]
    assert {len(sample) for sample in samples} == {4}
    assert len({sequence[0] for sample in samples for sequence in sample}) == 20
