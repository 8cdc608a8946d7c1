import bz2
import gzip
import json
import lzma

import pyarrow.parquet
import pytest

from regraft.errors import InputError
from regraft.layouts.discovery import find_checkpoints
from regraft.training import dataset
from regraft.training.records import MAX_RECORD_CHARACTERS, json_rows
from regraft.training.settings import DataSettings
from regraft.training.tokens import load_tokenizer

ROWS = [{"text": "w1 w2 w3", "source": None}, {"text": "w4 w5", "source": "later text"}]
JSONL = "".join(json.dumps(row) + "\n" for row in ROWS)
CHAT = [{"role": role, "content": f"w{number}"} for number, role in enumerate(["user", "assistant"] * 2)]


@pytest.fixture
def words(family):
    return load_tokenizer(family.base, family.instruct)


@pytest.fixture
def load(words, tmp_path):
    def run(train, **settings):
        data = DataSettings.model_validate({"train": train, "max_length": 4, **settings}, context=tmp_path)
        return dataset.load_sets(data, words, tmp_path / "cache")

    return run


FORMS = {
    "a.jsonl": JSONL.encode(),
    "windows.jsonl": JSONL.replace("\n", "\r\n\r\n").encode("utf-8-sig"),
    "powershell.jsonl": JSONL.encode("utf-16"),
    "array.json": json.dumps(ROWS, indent=2).encode(),
    "a.jsonl.gz": gzip.compress(JSONL.encode()),
    "a.jsonl.bz2": bz2.compress(JSONL.encode()),
    "a.jsonl.xz": lzma.compress(JSONL.encode()),
    "a.jsonl.zst": pyarrow.compress(JSONL.encode(), "zstd", asbytes=True),
}


@pytest.mark.parametrize("name", [*FORMS, "a.parquet", "texts"])
def test_every_format_packs_to_the_same_tokens(load, words, tmp_path, name):
    if name in FORMS:
        (tmp_path / name).write_bytes(FORMS[name])
    elif name == "a.parquet":
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(ROWS), tmp_path / name)
    else:
        (tmp_path / name).mkdir()
        for number, row in enumerate(ROWS):
            (tmp_path / name / f"{number}.txt").write_text(row["text"])
    assert [words.decode(row["input_ids"]) for row in load(name)[0]] == ["w1 w2 w3 </s>", "w4 w5 </s>"]


@pytest.mark.parametrize("name", ["a.jsonl.gz", "a.jsonl.xz", "a.jsonl.zst"])
def test_a_compressed_file_that_was_cut_off_is_refused(load, tmp_path, name):
    (tmp_path / name).write_bytes(FORMS[name][:-8])
    with pytest.raises(InputError, match=f"{name}.*cannot be read to its end"):
        load(name)


def test_only_the_assistants_turns_and_their_ends_have_a_loss(load, words, tmp_path):
    (tmp_path / "chat.jsonl").write_text("\n".join(json.dumps({"messages": turns}) for turns in (CHAT, CHAT[:2])))
    labels = dataset.collate(list(load("chat.jsonl", max_length=64)[0]))["labels"]
    assert [words.decode(row[row >= 0]) for row in labels] == ["w1 <|im_end|> w3 <|im_end|>", "w1 <|im_end|>"]


def test_sources_are_mixed_by_weight_and_validation_is_held_out(load, words, tmp_path):
    (tmp_path / "domain.txt").write_text("w1 " * 399)
    (tmp_path / "general.txt").write_text("w2 " * 3999)
    sources = [{"path": "domain.txt", "weight": 3}, {"path": "general.txt", "weight": 1}]
    train, validation = load(sources, validation_fraction=0.1)
    firsts = [words.decode(row["input_ids"][0]) for row in train]
    assert (firsts.count("w1"), firsts.count("w2"), len(validation)) == (90, 30, 10)


def test_a_source_is_tokenised_once_until_it_changes(load, tmp_path, capsys):
    (tmp_path / "a.jsonl").write_text(JSONL)
    load("a.jsonl")
    load("a.jsonl")
    assert capsys.readouterr().out.count("tokenising") == 1
    (tmp_path / "a.jsonl").write_text(JSONL * 2)
    assert len(load("a.jsonl")[0]) == 4


def test_a_budget_in_tokens_becomes_steps_of_chat_training(train, config, tmp_path):
    (tmp_path / "chat.jsonl").write_text((json.dumps({"messages": CHAT}) + "\n") * 8)
    settings = {"device": "cpu", "tokens": 3 * 2 * 12, "args": {"per_device_train_batch_size": 2}}
    train(config("data.train=chat.jsonl", train=settings))
    assert [each.step for each in find_checkpoints(tmp_path / "out")] == [3]


def test_a_hub_id_is_read_through_the_datasets_library(load, words, tmp_path, monkeypatch):
    """The library takes a folder of that name, in the working folder, for the data set."""
    (tmp_path / "elsewhere/org/set").mkdir(parents=True)
    (tmp_path / "elsewhere/org/set/train.jsonl").write_text(JSONL)
    monkeypatch.chdir(tmp_path / "elsewhere")
    monkeypatch.setattr(dataset.datasets.config, "HF_DATASETS_CACHE", tmp_path / "downloads")
    assert [words.decode(row["input_ids"]) for row in load("org/set")[0]] == ["w1 w2 w3 </s>", "w4 w5 </s>"]
    with pytest.raises(InputError, match=r"org/set.*the split"):
        load({"path": "org/set", "split": "typo"})


def test_a_record_past_the_limit_is_refused_by_its_line(tmp_path):
    (tmp_path / "long.jsonl").write_text('{"text": "w1"}\n' + "x" * (MAX_RECORD_CHARACTERS + 1))
    with pytest.raises(InputError, match=r"long.jsonl, line 2: is longer than the limit"):
        list(json_rows(tmp_path / "long.jsonl"))
