import os
import shutil
import threading
import time

import pytest
import torch

from regraft import RegraftError, extract_residual, graft_checkpoint
from regraft.checkpoints.layouts.discovery import find_checkpoints, resume_point
from regraft.core.errors import InputError
from regraft.graft.sources import Source
from regraft.inference.models import Loader
from tests.support.commands import REPOSITORY, two_ranks
from tests.support.models import assert_same, build, expected_graft, load_whole, make_family, snapshot, weights

pytestmark = pytest.mark.xdist_group("trainers")

TRAINERS = ("torchtitan", "verl", "lightning", "torchtune")
# The sizes of torchtitan's own smallest Llama, and of its smallest Qwen3 with experts.
DEBUG = {"vocab_size": 2048, "hidden_size": 256, "num_attention_heads": 16}
DEBUG_LLAMA = DEBUG | {"num_key_value_heads": 16, "num_hidden_layers": 6, "intermediate_size": 768}
DEBUG_EXPERTS = DEBUG | {"num_key_value_heads": 8, "num_hidden_layers": 2, "head_dim": 128}
DEBUG_EXPERTS |= {"num_experts": 8, "moe_intermediate_size": 16}
ONE_SHARD = {"torchtitan": "step-2/__1_0.distcp", "verl": "*_2/actor/model*rank_1.pt", "lightning": "*step=2.ckpt"}
ONE_SHARD["torchtune"] = "epoch_2/model-00001-*"


@pytest.fixture(scope="module", params=["as the source has it", pytest.param("real", marks=pytest.mark.full)])
def written(request, tmp_path_factory):
    is_real = request.param == "real"
    models = [build(**DEBUG_LLAMA), build("qwen3_moe", **DEBUG_EXPERTS)] if is_real else [build(), build("qwen3")]
    families = [make_family(tmp_path_factory.mktemp("family"), each) for each in models]
    path = os.pathsep.join([str(REPOSITORY / ".venv/trainers")] * is_real + [os.environ["PYTHONPATH"]])
    folders = (each.base.parent for each in families)
    two_ranks(
        REPOSITORY / "tests/support/trainers.py", *folders, *["real"] * is_real, env={"PYTHONPATH": path}
    ).finish()
    return families


@pytest.fixture
def family(written):
    return written[0]


@pytest.fixture
def trainer(request):
    return request.param


@pytest.fixture
def root(family, trainer, tmp_path):
    return shutil.copytree(family.base.parent / trainer, tmp_path / "run")


def truth(family, trainer, step):
    return family.base.parent / f"{trainer}-{step}"


@pytest.mark.full
@pytest.mark.parametrize("trainer", TRAINERS)
@pytest.mark.parametrize("apart", [False, True])
def test_a_run_is_grafted_cleaned_up_and_had_back(family, merge, root, states, cli, trainer, tmp_path, apart):
    older, newer = find_checkpoints(root)
    notes = [older.folder / "notes.txt", *[older.folder / "critic/model_world_size_1_rank_0.pt"] * (trainer == "verl")]
    for path in notes:
        path.parent.mkdir(exist_ok=True)
        path.write_text("mine")
    read = {str((older.folder / name).relative_to(root)) for name in older.weight_files}
    before, home = snapshot(root), tmp_path / "grafts" if apart else root
    settings = {"retention": {"undo": "exact"}, "out": str(home) if apart else None}
    assert merge(**settings) == [older.name, newer.name]
    assert states(home) == {older.name: "final", newer.name: "grafted"}
    assert merge(**settings) == []
    assert resume_point(find_checkpoints(home)).name == newer.name
    for step, each in enumerate(find_checkpoints(home), 1):
        assert_same(weights(each.graft), expected_graft(truth(family, trainer, step), family.base, family.instruct))
        assert load_whole(each.graft).config.architectures == ["LlamaForCausalLM"]
        assert "warning" not in cli("verify", each.graft)

    gone = before.keys() - snapshot(root).keys()
    assert read <= gone
    assert all(name.startswith(older.name) and "adapter" not in name for name in gone)
    assert all(path.read_text() == "mine" for path in notes)

    cli("ungraft", home / older.name if apart else older.path, "--out", tmp_path / "back")
    back = {name.removeprefix("model." * (trainer == "lightning")): t for name, t in weights(tmp_path / "back").items()}
    assert_same(back, weights(truth(family, trainer, 1)))
    assert not (tmp_path / "back/adapter_config.json").exists()
    assert (tmp_path / "back/config.json").exists() == (trainer != "lightning")
    graft_checkpoint(home / older.name if apart else older.path, tmp_path / "again", **family.pair)
    assert_same(weights(tmp_path / "again"), weights(find_checkpoints(home)[0].graft))


@pytest.mark.parametrize("trainer", TRAINERS)
@pytest.mark.parametrize("harm", ["truncated", "missing"])
def test_a_save_that_is_not_whole_is_not_grafted_and_the_one_before_stays(merge, root, states, trainer, harm):
    (shard,), (older, newer) = root.glob(ONE_SHARD[trainer]), find_checkpoints(root)
    (root / "last.ckpt").unlink(missing_ok=True)
    if trainer == "lightning" or harm == "truncated":
        os.truncate(shard, shard.stat().st_size // 2)
    else:
        shard.unlink()
    with pytest.raises(RegraftError, match=shard.name):
        merge(retention={})
    assert states(root) == {older.name: "grafted", newer.name: "incomplete"}


@pytest.mark.parametrize("trainer", TRAINERS)
def test_a_watch_follows_the_trainer_into_a_folder_one_level_down(merge, root, states, tmp_path):
    (top := tmp_path / "project").mkdir()
    threading.Timer(0.3, root.rename, [top / "v0-20260101"]).start()
    assert len(merge("watch", root=top, poll_seconds=0.05, idle_limit_seconds=1.5)) == 2
    assert [*states(top).values()] == ["grafted", "grafted"]


@pytest.mark.parametrize("trainer", ["verl"])
def test_verls_newest_save_waits_for_the_tracker_and_its_actor_can_be_named(family, root, states, tmp_path):
    (root / "latest_checkpointed_iteration.txt").write_text("1")
    assert states(root)["global_step_2"] == "incomplete"
    graft_checkpoint(root / "global_step_2/actor", tmp_path / "out", **family.pair)
    assert_same(weights(tmp_path / "out"), expected_graft(truth(family, "verl", 2), family.base, family.instruct))


@pytest.mark.parametrize("trainer", ["torchtune", "verl"])
def test_the_checkpoint_itself_is_scored_with_the_weights_that_were_trained(family, root, trainer):
    model = Loader("cpu").from_source(Source.locate(find_checkpoints(root)[0].path), family.instruct).model
    assert_same(model.state_dict(), weights(truth(family, trainer, 1)))


@pytest.mark.parametrize("trainer", ["torchtune"])
def test_torchtunes_last_epoch_has_no_state_so_the_one_before_stays(merge, root, states):
    shutil.copytree(root / "epoch_2", root / "epoch_3")
    for path in (root / "epoch_3").glob("model*"):
        os.utime(path, (time.time(),) * 2)
    merge(retention={})
    assert states(root) == {"epoch_1": "final", "epoch_2": "grafted", "epoch_3": "grafted"}


@pytest.mark.parametrize("trainer", ["lightning"])
def test_lightnings_last_file_is_grafted_if_it_is_no_copy_and_its_best_stays(merge, root, states):
    saved = torch.load(root / "last.ckpt", weights_only=False)
    torch.save(saved | {"global_step": 3}, root / "last.ckpt")
    saved["callbacks"] = {"ModelCheckpoint": {"monitor": "loss", "best_model_path": "/pod/epoch=0-step=1.ckpt"}}
    torch.save(saved, root / "epoch=0-step=2.ckpt")
    merge(retention={})
    assert states(root) == {"epoch=0-step=1": "grafted", "epoch=0-step=2": "grafted", "last": "grafted"}


def test_torchtitans_qwen_keeps_its_order_of_rows_and_a_stored_residual_brings_the_config(written, tmp_path):
    family = written[1]
    extract_residual(family.base, family.instruct, tmp_path / "ours")
    checkpoint = family.base.parent / "torchtitan/step-2"
    manifest = graft_checkpoint(checkpoint, tmp_path / "out", residual=tmp_path / "ours")
    graft_checkpoint(truth(family, "torchtitan", 2), tmp_path / "theirs", residual=tmp_path / "ours")
    assert_same(weights(tmp_path / "out"), weights(tmp_path / "theirs"))
    assert not manifest.report.warnings
    with pytest.raises(InputError, match="--base"):
        graft_checkpoint(checkpoint, tmp_path / "out", residual=family.residual)
