import json
import re
import shlex
import shutil
import subprocess
import sys
import zipfile
from importlib.metadata import version

import pytest

from regraft import graft_checkpoint
from regraft.cli.overview import COMMANDS
from regraft.cli.parser import parse, parsers
from regraft.flows.config import load_run_config, merge_layer
from regraft.run.run_file import write_run_settings
from regraft.tasks import embedded
from tests.support.commands import REPOSITORY

HEAVY = "{'torch', 'transformers', 'prefect', 'deepspeed', 'datasets'}"
LIGHT = f"""
import sys, regraft.cli
try:
    sys.exit(regraft.cli.main())
finally:
    assert not {HEAVY} & set(sys.modules), {HEAVY} & set(sys.modules)
"""


def test_the_light_commands_import_nothing_heavy(start, root, family):
    out = root / "checkpoint-9/residued"
    graft = ["graft", out.parent, "--out", out, "--base", family.base, "--instruct", family.instruct]
    graft_checkpoint(root / "checkpoint-100", root / "checkpoint-100/residued", **family.pair)
    for arguments in (["--help"], graft, ["verify", out], ["status", root], ["clean", root]):
        start("python", "-c", LIGHT, *arguments).finish()
    assert not (out.parent / "model.safetensors").exists()


def test_the_wheel_carries_the_flows_inside_the_package(tmp_path):
    for name in ("src", "flows", "tasks", "configs"):
        shutil.copytree(REPOSITORY / name, tmp_path / name, symlinks=True, ignore=shutil.ignore_patterns("*.egg-info"))
    for name in ("pyproject.toml", "prefect.yaml", "README.md"):
        shutil.copy(REPOSITORY / name, tmp_path)
    subprocess.run([sys.executable, "-m", "build", "--wheel", "--no-isolation"], cwd=tmp_path, check=True)
    names = zipfile.ZipFile(next((tmp_path / "dist").iterdir())).namelist()
    assert {
        "regraft/flows/merge.py",
        "regraft/tasks/driver.py",
        "regraft/prefect.yaml",
        "regraft/documents.yaml",
    } <= set(names)
    assert all(name.startswith("regraft") for name in names)


def test_a_flag_beats_a_variable_which_beats_the_runs_settings(cli, root, family, monkeypatch):
    given = []
    monkeypatch.setattr(embedded, "run_flow", lambda *_, config, **__: given.append(config.graft.save_dtype) or "")
    write_run_settings(root, {"model": {"residual": str(family.residual)}, "graft": {"save_dtype": "fp32"}})
    cli("merge", root)
    monkeypatch.setenv("SAVE_DTYPE", "fp16")
    assert "using SAVE_DTYPE=fp16" in cli("merge", root)
    assert "SAVE_DTYPE" not in cli("merge", root, "--save-dtype", "bf16")
    assert given == ["fp32", "fp16", "bf16"]


@pytest.mark.parametrize("variable", ["POLL_SECONDS=0", "SAVE_DTYPE=int8", "WATCH=maybe", "IDLE_LIMIT_SECONDS=-1"])
def test_a_wrong_variable_is_wrong_usage(cli, root, family, monkeypatch, variable):
    monkeypatch.setenv(*variable.split("="))
    assert f"error: {variable}" in cli("merge", root, "--residual", family.residual, status=2)


def test_a_merge_without_a_residual_or_a_root_says_what_to_give(cli, root):
    assert "--residual DIR" in cli("merge", root, status=2)
    assert "ROOT" in cli("merge", status=2)
    assert str(root / "typo") in cli("status", root / "typo", status=1)


def test_init_writes_a_config_that_loads_with_every_section_on_and_replaces_nothing(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    cli("init")
    assert "nothing is deleted" in cli("run", "regraft.yaml", "--dry-run")
    text = re.sub(r"^# (?= |\w+:)", "", (path := tmp_path / "regraft.yaml").read_text(), flags=re.MULTILINE)
    path.write_text(text)
    assert "s3://bucket/run-backup" in cli("run", path, "--dry-run")
    assert "--out" in cli("init", status=2)
    assert path.read_text() == text


@pytest.mark.parametrize("named", ["new.yaml", "corpus.jsonl", "documents", "run"])
def test_no_config_that_init_writes_deletes_anything(cli, config, root, tmp_path, monkeypatch, named):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(REPOSITORY / "configs/demo/documents", "documents")
    cli("init", named, "--out", path := tmp_path / "written.yaml")
    if named == "run":
        assert "retention" not in merge_layer(path)
    else:
        assert load_run_config(path).retention_in_force() is None


def test_a_shipped_config_deletes_only_where_a_comment_says_so():
    deleting = {path for path in REPOSITORY.glob("configs/*.yaml") if load_run_config(path).retention_in_force()}
    assert {path.stem for path in deleting} == {"ddp", "demo", "h200", "zero3"}
    assert all("# This deletes" in path.read_text() for path in deleting)


def test_the_version_is_the_packages(cli):
    assert cli("--version") == f"regraft {version('regraft')}\n"


@pytest.mark.parametrize("flags", [(), ("--out", "elsewhere/my.yaml")])
def test_init_fits_a_folder_of_documents(cli, family, tmp_path, monkeypatch, flags):
    monkeypatch.chdir(tmp_path)
    (folder := tmp_path / "my: #é/docs").mkdir(parents=True)
    (folder / "a.md").write_text("w1 w2 w3")
    cli("init", folder, *flags, "--base", "base", "--instruct", "instruct", "--gpus", "cpu")
    path = tmp_path / flags[1] if flags else folder / "regraft.yaml"
    config, recipe = load_run_config(path), load_run_config(REPOSITORY / "configs/documents.yaml")
    assert (config.data.train[0].path, config.model.base) == (str(folder), str(family.base))
    assert (config.synthesize, config.tune) == (recipe.synthesize, recipe.tune)
    assert config.train.args.items() >= recipe.train.args.items()  # So little text on so small a model is the recipe's.
    assert not config.output_dir.startswith(str(folder))
    assert json.loads(cli("data", path, "--json"))["tokens"] == 4


def test_init_fits_records_and_another_trainers_run(
    cli, flow_here, config, family, root, states, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    assert "typo.jsonl" in cli("init", "typo.jsonl", status=1)
    cli("init", "corpus.jsonl")
    written = load_run_config(tmp_path / "regraft.yaml")
    assert (written.data.train[0].path, written.synthesize) == (str(tmp_path / "corpus.jsonl"), None)
    command = cli("init", "run", "--base", "base", "--instruct", "instruct").partition("then: regraft ")[2]
    flow_here(*shlex.split(command))
    assert set(states(tmp_path / "run-grafts").values()) == {"grafted"}


def test_the_help_has_each_command_under_its_step_and_ends_with_an_example_that_parses(cli):
    overview = cli("--help")
    assert overview.index("prepare:") < overview.index("  init") < overview.index("serve:") < overview.index("  export")
    assert parsers()[1].keys() == COMMANDS.keys()
    for name in COMMANDS:
        program, *words = shlex.split(cli(name, "--help").splitlines()[-1])
        assert (program, parse(words).command) == ("regraft", name)
