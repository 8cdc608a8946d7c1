import json
import random
import re
import string

import numpy as np
import pytest
import tokenizers
import transformers

from regraft.data import encoding, records
from regraft.data.encoding import Encoder
from regraft.data.records import Record
from regraft.data.selection import select
from regraft.data.settings import DataSettings
from tests.support.commands import REPOSITORY
from tests.support.templates import byte_tokenizer

HANDBOOK = REPOSITORY / "configs/demo/handbook.txt"


def essay(seed, words=200):
    chance = random.Random(seed)
    return " ".join("".join(chance.choices(string.ascii_lowercase, k=4)) for _ in range(words))


def near_copy(text):
    """In capitals, with other line breaks, and another first word."""
    return re.sub(r"(.{40,}?) ", "\\1,\n", "Copied " + text[5:].upper())


@pytest.fixture
def split(tmp_path):
    """The documents that are trained on, and those that are held out."""

    def run(train, **settings):
        data, words = DataSettings.model_validate({"train": train, **settings}, context=tmp_path), byte_tokenizer()
        chosen = select(data, words, tmp_path / "cache")
        texts = ("".join(words.decode(row["input_ids"]) for row in rows) for rows in (chosen.train, chosen.validation))
        return [list(filter(None, each.replace("<s>", "").split("</s>"))) for each in texts]

    return run


def test_whole_documents_are_held_out_with_their_copies_in_every_source(split, jsonl):
    texts = list(map(essay, range(30)))
    sources = [jsonl([*texts, *texts[::-1], *map(near_copy, texts)]), jsonl([*texts, "More."], "b.jsonl")]
    trained, held = split(sources, validation_fraction=0.2, max_length=100)
    originals = {*held} & {*texts}
    assert 5 <= len(originals) <= 7
    assert sorted(held) == sorted([*originals, *originals, *map(near_copy, originals)])
    assert ({*held} & {*trained}, len(trained)) == (set(), 4 * (30 - len(originals)) + 1)
    trained, held = split(sources, validation_fraction=0.2, deduplicate=True)
    assert ({*held}, len(held), sorted([*trained, *held])) == (originals, len(originals), sorted([*texts, "More."]))


def test_of_a_lone_document_the_end_is_held_out(split, see, jsonl):
    (trained,), (held,) = split(jsonl([text := essay(0)]), validation_fraction=0.1)
    assert (trained + held, round(len(held) / len(text), 1)) == (text, 0.1)
    assert len(see("a.jsonl", validation_fraction=0.1)["warnings"]) == 1
    assert "1.0%" in see(jsonl(map(essay, range(3))), validation_fraction=0.01).warnings


def test_duplicates_are_reported_and_removed_only_if_asked(see, jsonl):
    half_new = essay(0)[:500] + " " + essay(9)[:500]
    distinct = [essay(0), essay(1), half_new, "item 12", "item 21", "?", "!", "今日は晴れです", "明日は雨でしょう"]
    source = jsonl([*distinct, essay(0), essay(0), near_copy(essay(1))])
    seen = see(source)
    assert (len(seen.documents), [seen["sources"][0][f"{kind}_duplicates"] for kind in ("exact", "near")]) == (
        12,
        [2, 1],
    )
    assert re.search(r"2 exact and 1 near duplicates: \S+, line 10 repeats \S+, line 1\.", seen.warnings)
    assert see(source, deduplicate="exact").documents == [*distinct, near_copy(essay(1))]
    seen = see(source, deduplicate=True)
    assert (seen.documents, seen["sources"][0]["removed"], seen.warnings) == (distinct, 3, "")


def test_conversations_that_share_a_long_system_prompt_are_no_copies(see, jsonl):
    rows = [
        {"system": essay(0), "prompt": f"Question {number}?", "completion": essay(number, 9)} for number in range(9)
    ]
    seen = see(jsonl(rows), validation_fraction=0.2, deduplicate=True)
    assert (seen["sources"][0]["removed"], seen.warnings) == (0, "")


@pytest.mark.parametrize("setting", ["data.validation", "evaluate.domain"])
def test_overlap_with_what_is_held_out_is_reported_and_removed_from_training(see, jsonl, setting):
    train, held = jsonl(map(essay, range(5))), f"--set={setting}={jsonl([near_copy(essay(1)), essay(7)], 'held.jsonl')}"
    seen = see(train, held)
    assert (seen["sources"][0]["overlapping"], "a.jsonl, line 2" in seen.warnings) == (1, True)
    seen = see(train, held, deduplicate=True)
    assert (seen.documents, seen.warnings) == ([essay(each) for each in (0, 2, 3, 4)], "")


def test_a_held_out_page_inside_a_long_training_document_is_reported(see, jsonl):
    seen = see(jsonl([" ".join(map(essay, range(20)))]), validation=jsonl([essay(7), essay(99)], "held.jsonl"))
    assert seen["sources"][1]["shared_with_training"] == pytest.approx(0.5, abs=0.05)
    assert "held.jsonl: " in seen.warnings


def test_sources_are_mixed_by_weight_and_each_has_its_own_epochs(see, jsonl):
    small = jsonl([essay(99)], "b.jsonl")
    sources = [{"path": jsonl(map(essay, range(30))), "weight": 3}, {"path": small, "weight": 1}]
    seen = see(sources, "--set=train.args.num_train_epochs=2", max_length=16)
    first, second = seen["sources"]
    assert second["tokens_an_epoch"] == pytest.approx(first["tokens"] / 3, rel=0.01)
    assert (first["epochs"], second["epochs"]) == (2, pytest.approx(20, rel=0.05))
    assert re.fullmatch(r"\S+b.jsonl: \D+\d\d epochs.*", seen.warnings)
    assert "max_steps" in see(sources, "--set=train.args.max_steps=1", max_length=16).warnings


def test_a_second_run_reads_no_source_until_it_changes(see, jsonl, monkeypatch):
    opened, read = [], records.json_rows
    monkeypatch.setattr(records, "json_rows", lambda path, _: opened.append(path.name) or read(path))
    sources = [jsonl(["One."]), jsonl(["Two."], "b.jsonl")]
    assert see(sources) == see(sources)
    jsonl(["Three."], "b.jsonl")
    assert (see(sources).documents, opened) == (["One.", "Three."], ["a.jsonl", "b.jsonl", "b.jsonl"])


def test_a_text_that_has_its_own_marks_gets_no_second_and_an_empty_one_is_counted(see, jsonl):
    seen = see(jsonl(["<s>One.</s>", "", {"prompt": "Why?", "completion": " "}, "Two."]))
    assert (seen.text, "2 records" in seen.warnings) == ("<s>One.</s><s>Two.</s>", True)


def sentence_piece_like():
    core = tokenizers.Tokenizer(tokenizers.models.BPE())
    core.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace()
    core.train([str(HANDBOOK)], tokenizers.trainers.BpeTrainer(vocab_size=300, show_progress=False))
    core.pre_tokenizer, steps = None, [tokenizers.normalizers.Prepend("▁"), tokenizers.normalizers.Replace(" ", "▁")]
    core.normalizer = tokenizers.normalizers.Sequence(steps)
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core)


@pytest.mark.parametrize("make", [byte_tokenizer, sentence_piece_like])
def test_a_long_text_in_pieces_has_the_tokens_of_the_whole(make, monkeypatch):
    monkeypatch.setattr(encoding, "_PIECE_CHARACTERS", 50)
    monkeypatch.setattr(encoding, "_BATCH_CHARACTERS", 700)
    words, text = make(), HANDBOOK.read_text()
    parts = [Record("", text[:1001], continues=True), Record("", text[1001:])]
    pieces = [ids for batch in Encoder(words, 16, mark_ends=False).batches(parts) for _, ids in batch]
    assert len(pieces) > 30
    assert np.concatenate(pieces).tolist() == words(text)["input_ids"]


def test_samples_show_their_loss_in_colour_or_in_brackets_and_stay_text(cli, data_config, jsonl, monkeypatch):
    path = data_config(jsonl([{"prompt": "[bold]Hi\x1b[2J", "completion": "Hello."}]))
    assert "[bold]Hi\\x1b[2J<|im_end|>\n<|im_start|>assistant\n[[<think>" in cli("data", path, "--show")
    for name, value in {"TTY_COMPATIBLE": "1", "TERM": "xterm", "NO_COLOR": ""}.items():
        monkeypatch.setenv(name, value)
    assert "\x1b[32mHello.<|im_end|>" in cli("data", path, "--show", 1)
    assert json.loads(cli("data", path, "--json"))["samples"] == []


def test_preflight_carries_the_summary_and_names_what_is_not_read(cli, config, tmp_path):
    (tmp_path / "docs").mkdir()
    (tmp_path / "docs/a.txt").write_text("w1 w2 " * 8)
    (tmp_path / "docs/b.png").touch()
    findings = json.loads(cli("preflight", config("data.train=docs", "train.args.max_steps=30"), "--json"))["findings"]
    ours = "\n".join(f"{each['level']} {each['message']}" for each in findings if each["check"] == "data")
    assert re.search(r"ok \S+docs: 1 file, 1 document, 17 tokens, 30 epochs", ours)
    assert re.search(r"warning \S+b.png is not read", ours)
    assert re.search(r"warning \S+docs: the run makes 30 epochs", ours)
