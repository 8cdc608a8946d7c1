import json
import os
import shutil
import subprocess
import sys

import pytest
from safetensors.torch import save_file

from regraft import RegraftError
from tests.support.models import (
    add_checkpoint,
    assert_same,
    build,
    expected_graft,
    snapshot,
    use_architecture,
    weights,
)

NAMES = ["checkpoint-9", "checkpoint-10", "checkpoint-100"]
QUICK = {"quick": True, "max_new_tokens": 2, "gate": {}}


@pytest.fixture
def out(tmp_path):
    return tmp_path / "grafts"


def test_with_no_checkpoint_the_messages_name_the_trainers_folder(merge, cli, tmp_path, out, caplog):
    (empty := tmp_path / "empty").mkdir()
    merge("watch", root=empty, out=str(out), idle_limit_seconds=0.1)
    assert f"no checkpoint appeared in {empty}." in caplog.text
    with pytest.raises(RegraftError, match="empty: holds no checkpoint"):
        merge(root=out)
    assert "has no graft yet" in cli("chat", out, "-p", "w1", status=1)


def everything_in(folder):
    return {path: path.lstat().st_mtime_ns for path in (folder, *folder.rglob("*"))}


def test_nothing_is_written_into_the_trainers_folder_and_its_rotation_takes_no_graft(merge, root, out, family, states):
    before, expected = everything_in(root), expected_graft(root / NAMES[0], family.base, family.instruct)
    assert merge(out=str(out), evaluate=QUICK, tune={"trials": 1, "metric": "general_loss"}) == NAMES
    assert everything_in(root) == before
    assert (out / "best").resolve() == out / "tuned"
    assert (out / "report.html").is_file()
    shutil.rmtree(root / NAMES[0])
    add_checkpoint(root, family, 200)
    assert merge(root=out) == ["checkpoint-200"]
    assert [*states(out).values()] == ["final", "grafted", "grafted", "grafted"]
    assert_same(weights(out / NAMES[0]), expected)


def test_the_commands_take_either_folder_and_ungraft_takes_the_graft(flow_here, root, out, family, tmp_path):
    trained, pair = weights(root / NAMES[0]), ["--base", family.base, "--instruct", family.instruct]
    assert f"The model is in {out / NAMES[2]}" in flow_here("merge", root, "--out", out, *pair)
    assert "not cleaned up" in flow_here("ungraft", out / NAMES[0], "--out", tmp_path / "back", status=1)
    flow_here("clean", root, "--out", out, "--set=retention.undo=exact")
    assert os.listdir(root) == [NAMES[2]]
    (record,) = out.glob(f"{NAMES[0]}.undo-*")
    assert json.loads(flow_here("status", out, "--json"))["checkpoints"][0]["undo"] == str(record)
    assert "rebuilds" in flow_here("verify", record)
    assert "only copy" in flow_here("graft", root / NAMES[2], "--out", out / NAMES[0], *pair, status=2)
    flow_here("merge", out, "--scale=0.5", "--redo-final")
    flow_here("chat", out, "-p", "w1", "--max-new-tokens=2", "--domain-scale=0.5")
    shutil.rmtree(root)
    flow_here("ungraft", out.rename(tmp_path / "moved") / NAMES[0], "--out", tmp_path / "back")
    assert_same(weights(tmp_path / "back"), trained)


def test_pruning_takes_only_that_graft_and_its_record(merge, out, states):
    merge(out=str(out), retention={})
    merge(out=str(out), retention={"grafts": {"latest": 2}, "prune_final_grafts": True})
    assert states(out) == {NAMES[1]: "final", NAMES[2]: "grafted"}
    assert sorted(path.name.partition(".undo")[0] for path in out.glob("checkpoint*")) == [NAMES[1], *NAMES[1:]]


def test_what_was_cleaned_up_in_place_is_grafted_from_its_record(merge, root, out, states):
    merge(retention={"undo": "exact"})
    before = snapshot(root)
    assert merge(out=str(out)) == NAMES
    assert [*states(out).values()] == ["final", "final", "grafted"]
    assert snapshot(root) == before
    assert_same(weights(out / NAMES[0]), weights(root / NAMES[0] / "residued"))


def test_a_folder_that_would_mix_two_runs_or_cover_checkpoints_is_refused(merge, root, out, tmp_path):
    other = shutil.copytree(root, tmp_path / "other")
    merge(out=str(out))
    before = snapshot(tmp_path)
    for folder, given, cause in (
        (other, out, "holds the grafts of"),
        (root, root, "the trainer's folder"),
        (root, root / NAMES[0] / "inside", "in a checkpoint"),
        (root, other, "checkpoints of its own"),
    ):
        with pytest.raises(RegraftError, match=cause):
            merge(root=folder, out=str(given))
    assert snapshot(tmp_path) == before


@pytest.mark.full
def test_a_run_with_merge_out_backs_up_and_a_restart_sets_its_grafts_aside(flow_here, config, out, tmp_path, states):
    path = config(f"merge.out={out}", "retention={}", f"publish.backup={tmp_path / 'backup'}")
    assert f"The model is in {out / 'checkpoint-4'}" in flow_here("run", path)
    assert states(tmp_path / "out") == {"checkpoint-2": "final", "checkpoint-4": "grafted"}
    assert not list((tmp_path / "out").glob("*/residued*"))
    shutil.rmtree(tmp_path / "out")
    assert "fetching checkpoint-4" in flow_here("run", path)
    flow_here("run", config(f"merge.out={out}", "train.args.max_steps=2"), "--restart")
    assert states(out) == {"checkpoint-2": "grafted"}
    assert len(list(out.glob("set-aside/*/checkpoint-*"))) == 3


def test_other_models_under_root_are_pointed_to(merge, root, family, tmp_path, caplog):
    for version in ("v0", "v1"):
        shutil.copytree(root, tmp_path / "swift" / version)
    with pytest.raises(RegraftError, match=r"Name one run's folder: .*swift/v0.*swift/v1"):
        merge(root=tmp_path / "swift")
    with pytest.raises(RegraftError, match=f"regraft graft {family.checkpoint} --out"):
        merge(root=family.checkpoint)
    shutil.copytree(family.checkpoint, root, dirs_exist_ok=True)
    merge()
    assert f"regraft graft {root} --out" in caplog.text


def test_models_of_2000_shards_are_grafted_with_1024_descriptors(family, tmp_path):
    use_architecture(family, build("qwen3_moe", num_experts=334, num_experts_per_tok=2, moe_intermediate_size=4))
    for folder in (family.base, family.instruct, family.checkpoint):
        tensors = weights(folder)
        (folder / "model.safetensors").unlink()
        files = {name: f"model-{place:05}-of-{len(tensors):05}.safetensors" for place, name in enumerate(tensors, 1)}
        for name, file in files.items():
            save_file({name: tensors[name]}, folder / file)
        (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": files}))
    assert len(list(family.base.glob("*.safetensors"))) > 2000
    pair = ["--base", family.base, "--instruct", family.instruct]
    limited = ["sh", "-c", 'ulimit -n 1024 && exec "$@"', "sh", sys.executable, "-m", "regraft"]
    subprocess.run([*limited, "graft", family.checkpoint, "--out", tmp_path / "out", *pair], check=True)
    assert_same(weights(tmp_path / "out"), expected_graft(family.checkpoint, family.base, family.instruct))
