import os
import pickle
import shutil

import pytest
import torch

from regraft import RegraftError, graft_checkpoint
from regraft.checkpoints.layouts.discovery import find_checkpoints, resume_point
from regraft.checkpoints.weights.pickles import NeedsCodeError
from regraft.train.checkpointing.loading import read_state
from tests.support.commands import REPOSITORY, two_ranks
from tests.support.models import assert_same, build, left_in, load_whole, make_family, rewrite, snapshot, weights
from tests.support.oracle import are_same, rounded

pytestmark = pytest.mark.xdist_group("layouts")

LAYOUTS = ("zero2", "zero3", "dcp", "accelerate")
# The second rank's file of each.
SHARDS = {"zero2": "*rank_1*optim*", "zero3": "*/*rank_1*optim*", "dcp": "__1_0.distcp"}


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    """Odd sizes make ZeRO pad, and FSDP split unevenly."""
    models = {
        "tied": build(tie_word_embeddings=True, vocab_size=33, intermediate_size=47),
        "experts": build("qwen3_moe", num_experts=3, num_experts_per_tok=3, moe_intermediate_size=8),
    }
    families = {name: make_family(tmp_path_factory.mktemp(name), model) for name, model in models.items()}
    two_ranks(REPOSITORY / "tests/support/writers.py", *(each.base.parent for each in families.values())).finish()
    return families


@pytest.fixture
def family(written):
    return written["tied"]


@pytest.fixture
def layout(request):
    return request.param


@pytest.fixture
def root(family, layout, tmp_path):
    return shutil.copytree(family.base.parent / layout, tmp_path / "run")


@pytest.mark.parametrize("architecture", ["tied", "experts"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_graft_is_bit_for_bit_that_of_the_vendors_conversion(written, tmp_path, architecture, layout):
    family = written[architecture]
    newest, converted = find_checkpoints(family.base.parent / layout)[-1], family.base.parent / f"{layout}-converted"
    manifest = graft_checkpoint(newest.path, tmp_path / "ours", **family.pair, save_dtype="fp32")
    graft_checkpoint(converted, tmp_path / "theirs", **family.pair, save_dtype="fp32")
    assert_same(weights(tmp_path / "ours"), weights(tmp_path / "theirs"))
    assert weights(tmp_path / "ours").keys() == weights(family.instruct).keys()
    assert not manifest.report.passed_through
    assert ("master weights" in manifest.report.read_from) == layout.startswith("zero")
    assert not torch.equal(load_whole(tmp_path / "ours").lm_head.weight, load_whole(family.instruct).lm_head.weight)


@pytest.mark.parametrize("architecture", ["tied", "experts"])
def test_checkpoints_of_different_layouts_are_blended(written, tmp_path, architecture):
    family, top = written[architecture], written[architecture].base.parent
    sharded, converted = (
        [find_checkpoints(top / each)[-1].path for each in LAYOUTS],
        [top / f"{each}-converted" for each in LAYOUTS],
    )
    for name, checkpoints in (("ours", sharded), ("theirs", converted)):
        graft_checkpoint(checkpoints, tmp_path / name, **family.pair, domain_scale=0.7, save_dtype="fp32")
    assert_same(weights(tmp_path / "ours"), weights(tmp_path / "theirs"))
    load_whole(tmp_path / "ours")


@pytest.mark.parametrize("layout", LAYOUTS)
def test_merge_status_clean_and_resume_know_the_layout(merge, root, states):
    older, newer = find_checkpoints(root)
    before = snapshot(newer.path)
    assert merge(retention={}) == [older.name, newer.name]
    assert states(root) == {older.name: "final", newer.name: "grafted"}
    assert left_in(older.path) == ["residued"]
    assert before.items() <= snapshot(newer.path).items()
    assert resume_point(find_checkpoints(root)).name == newer.name


@pytest.mark.parametrize(
    ("architecture", "undo", "domain_scale"),
    [("tied", "rounded", 1), ("experts", "exact", 1), ("experts", "exact", 0.7)],
)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_layouts_weights_come_back_and_load(written, cli, tmp_path, architecture, undo, domain_scale, layout):
    family = written[architecture]
    older, newer = find_checkpoints(shutil.copytree(family.base.parent / layout, tmp_path / "run"))
    saved = read_state(older.path)
    for each in (older, newer):
        graft_checkpoint(each.path, each.graft, **family.pair, domain_scale=domain_scale)
    cli("clean", tmp_path / "run", f"--set=retention.undo={undo}")
    cli("ungraft", older.path, "--out", tmp_path / "back")
    assert are_same(weights(tmp_path / "back"), saved if undo == "exact" else rounded(saved))
    shutil.copy(family.base / "config.json", tmp_path / "back")
    load_whole(tmp_path / "back")


@pytest.mark.parametrize("layout", ["zero2", "zero3"])
def test_zeros_optimizer_files_are_weights_and_make_no_room(root):
    assert all(not each.optimizer_files and len(each.weight_files) >= 3 for each in find_checkpoints(root))


@pytest.mark.parametrize("harm", ["missing", "truncated"])
@pytest.mark.parametrize("layout", SHARDS)
def test_a_shard_that_is_not_whole_is_named_and_makes_the_checkpoint_incomplete(root, family, layout, states, harm):
    newest = find_checkpoints(root)[-1]
    shard = next(newest.path.glob(SHARDS[layout]))
    shard.unlink() if harm == "missing" else os.truncate(shard, shard.stat().st_size // 2)
    with pytest.raises(RegraftError, match=shard.name):
        graft_checkpoint(newest.path, root.parent / "out", **family.pair)
    assert states(root)[newest.name] == "incomplete"


@pytest.mark.parametrize("layout", ["accelerate"])
def test_save_state_is_resumable_only_with_every_ranks_random_state(root):
    (root / "checkpoint_2/random_states_1.pkl").unlink()
    assert resume_point(find_checkpoints(root)).name == "checkpoint_1"
    (root / "checkpoint_2/random_states_0.pkl").unlink()
    assert "random_states_0.pkl" in find_checkpoints(root)[-1].why_incomplete


@pytest.mark.parametrize("layout", ["zero3"])
def test_gathered_weights_are_read_unless_they_are_empty(root, family, tmp_path):
    folder = root / "checkpoint-2"
    shutil.copy(family.checkpoint / "model.safetensors", folder)
    assert graft_checkpoint(folder, tmp_path / "out", **family.pair).report.read_from == "model.safetensors"
    rewrite(folder, lambda t: {name: torch.zeros(0) for name in t})
    assert "global_step2" in graft_checkpoint(folder, tmp_path / "out", **family.pair).report.read_from


@pytest.mark.parametrize("layout", ["dcp"])
def test_metadata_that_needs_code_is_named_and_not_run(root, family, tmp_path):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    (root / "step-2/.metadata").write_bytes(pickle.dumps(MakesAFolder()))
    with pytest.raises(NeedsCodeError, match=r"\.metadata.*posix.mkdir"):
        graft_checkpoint(root / "step-2", tmp_path / "out", **family.pair)
    assert not (tmp_path / "ran").exists()


def test_another_models_shards_are_refused(written, tmp_path):
    with pytest.raises(RegraftError, match="another model"):
        graft_checkpoint(
            written["tied"].base.parent / "zero3/checkpoint-2", tmp_path / "out", **written["experts"].pair
        )
