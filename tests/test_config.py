import json

import pytest

from regraft.core.config_files import parse_value
from regraft.core.errors import UsageError
from regraft.flows.config import assignment, load_run_config
from tests.support.commands import REPOSITORY

CLEAN = """model:
  base: org/model
data:
  train: data/a.jsonl
output_dir: runs/é
train:
  args:
    learning_rate: 2e-5
    save_strategy: no
"""


@pytest.fixture
def load(tmp_path):
    def run(content, *assignments):
        (tmp_path / "run.yaml").write_bytes(content if isinstance(content, bytes) else content.encode())
        return load_run_config(tmp_path / "run.yaml", map(assignment, assignments))

    return run


def test_values_mean_what_people_think_and_paths_start_at_the_file(load, tmp_path):
    config = load(CLEAN, "train.args.weight_decay=1e-2", "graft.scale=8e-1")
    assert config.train.args == {"learning_rate": 2e-5, "save_strategy": "no", "weight_decay": 0.01}
    assert (config.graft.scale, config.model.base) == (0.8, "org/model")
    assert (config.output_dir, config.data.train[0].path) == (f"{tmp_path}/runs/é", f"{tmp_path}/data/a.jsonl")
    assert (config.retention, load(CLEAN + "retention: {}").retention.checkpoints.latest) == (None, 1)


@pytest.mark.parametrize(
    "saved",
    [
        CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        "---\n" + CLEAN.replace(": ", ":\xa0") + "---\n",
    ],
    ids=["notepad", "powershell", "pasted"],
)
def test_a_file_as_people_save_it_gives_the_clean_result(load, saved):
    assert load(saved) == load(CLEAN)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CLEAN + "scale: 0.5", "scale: no such key. It belongs at graft.scale"),
        (CLEAN + "graft: {save_dtyp: fp16}", "Did you mean save_dtype"),
        (CLEAN + "graft: {save_dtype: int8}", "Use bf16, fp16 or fp32"),
        (CLEAN + "output_dir: again", "line 10: `output_dir` is set twice"),
        (CLEAN.replace("  base", "\tbase"), "line 2.*not tabs"),
        (CLEAN.encode("latin-1"), "line 5: is not UTF-8"),
        (CLEAN + "    hub_token: hf_abc", "set the HF_TOKEN variable"),
        ("output_dir: x", "model.base is missing"),
        ("", "holds no settings"),
        (CLEAN + "  strategy:", "train.strategy: has no value"),
        (f"```yaml\n{CLEAN}```", "starts with a Markdown fence"),
        ("a: " + "[" * 5000, "deeper than the limit"),
        ("a0: &a0 [1]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n},' * 9}]\n" for n in range(9)), "past the limit"),
        ("a: &a {x: 1}\nb: {<<: *a, y: hf_abc, y: 2}", "line 2: `y` is set twice"),
        ("1: hf_abc\n01: 2", "line 2.*set twice"),
        (json.dumps({"a": "x" * 2_000_000}), "larger than a config's limit"),
    ],
    ids=range(16),
)
def test_a_wrong_config_names_the_file_the_cause_and_the_fix(load, text, message):
    with pytest.raises(UsageError, match=f"run.yaml.*{message}") as raised:
        load(text)
    assert "hf_abc" not in str(raised.value)


def test_only_decimal_numbers_are_numbers_and_a_float_keeps_its_spelling():
    texts = ["no", "on", "1:30", "2024-01-01", "0x1f", ".inf", "="]
    assert parse_value(f"[{', '.join(texts)}]") == texts
    assert parse_value("[010, 1_000, 1e-4, True, ~]") == [10, 1000, 0.0001, True, None]
    assert parse_value("2e-3").spelling == "2e-3"


def test_save_total_limit_alone_deletes_only_in_a_run_that_grafts_nothing(load):
    limit = "train.args.save_total_limit=3"
    retention = load(CLEAN, limit).retention_in_force()
    assert (retention.checkpoints.latest, retention.prune_ungrafted) == (3, True)
    assert load(CLEAN, limit, "model.instruct=org/chat").retention_in_force() is None


def test_the_reference_is_up_to_date(start):
    assert (
        start("python", REPOSITORY / "scripts/config_reference.py").finish()
        == (REPOSITORY / "docs/config.md").read_text()
    )
