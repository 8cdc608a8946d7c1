import json
from itertools import groupby

import pytest

from regraft.data.documents import cache
from regraft.data.files import Ledger
from regraft.data.passages import documents_in, passages_in
from regraft.data.records import read_records
from regraft.data.settings import DataSettings, DataSource
from tests.support.models import SIZES
from tests.support.templates import OWN, byte_tokenizer


class Seen(dict):
    """What `regraft data --json` says, and its samples as text."""

    @property
    def text(self):
        return "".join(self.tokenizer.decode(each["input_ids"]) for each in self["samples"])

    @property
    def documents(self):
        return [each.removeprefix("<s>") for each in self.text.split("</s>")[:-1]]

    @property
    def scored(self):
        """For each sample, each run of tokens that have a loss."""
        runs = (groupby(each["labels"], lambda label: label >= 0) for each in self["samples"])
        return [[self.tokenizer.decode(list(run)) for has_loss, run in each if has_loss] for each in runs]

    @property
    def warnings(self):
        return "\n".join(self["warnings"])


class Passages(list):
    @property
    def text(self):
        return "\n\n".join(passage.text for passage in self)

    @property
    def contents(self):
        return [passage.content for passage in self]


@pytest.fixture
def template():
    return OWN["qwen3"]


@pytest.fixture
def data_config(tmp_path, template):
    """Its models have no weights."""
    words = byte_tokenizer(template)
    words.save_pretrained(tmp_path / "instruct")
    words.chat_template = None
    words.save_pretrained(tmp_path / "base")
    (tmp_path / "base/config.json").write_text(json.dumps(SIZES | {"model_type": "llama", "vocab_size": len(words)}))

    def write(train, **data):
        settings = {"model": {"base": "base", "instruct": "instruct"}, "output_dir": "out"}
        settings["data"] = {"train": train, "max_length": 4096, **data}
        (tmp_path / "run.json").write_text(json.dumps(settings))
        return tmp_path / "run.json"

    return write


@pytest.fixture
def see(cli, data_config, template):
    def run(train, *flags, status=0, **data):
        output = cli("data", data_config(train, **data), "--json", "--show", 10_000, *flags, status=status)
        if status:
            return output
        seen = Seen(json.loads(output))
        seen.tokenizer = byte_tokenizer(template)
        return seen

    return run


@pytest.fixture
def jsonl(tmp_path):
    def write(rows, name="a.jsonl"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        lines = (json.dumps({"text": row} if isinstance(row, str) else row) + "\n" for row in rows)
        (tmp_path / name).write_text("".join(lines))
        return name

    return write


@pytest.fixture(autouse=True)
def nothing_is_converted_yet(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


@pytest.fixture
def folder(tmp_path):
    def write(files, name="corpus"):
        for file, content in files.items():
            (path := tmp_path / name / file).parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(content.encode() if isinstance(content, str) else content)
        return f"./{name}"

    return write


@pytest.fixture
def read(tmp_path, monkeypatch):
    """Returns the passages of one file. It is converted in this process, so the libraries are imported once."""
    monkeypatch.setattr(cache, "call_in_child", lambda name, work, stop, progress: work(progress))

    def passages(name, content, characters=800):
        (path := tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else bytes(content))
        source, found = DataSource(path=str(path)), Passages()
        found.ledger = Ledger()
        for document in documents_in(read_records(source, DataSettings(train=[source]), found.ledger)):
            found += passages_in(document, source, characters)
        return found

    return passages
