import pytest
import torch

from regraft import extract_residual, graft_checkpoint
from regraft.checkpoints.weights.index import open_weights
from regraft.checkpoints.weights.views import Unshuffled
from regraft.core.errors import InputError, RegraftError
from tests.support.models import (
    EMBEDDING,
    MATRIX,
    build,
    load_whole,
    moved,
    rewrite,
    save,
    snapshot,
    use_architecture,
    weights,
)
from tests.support.trainers import in_metas_order

QUERIES_AND_KEYS = [f"model.layers.{layer}.self_attn.{each}_proj.weight" for layer in (0, 1) for each in "kq"]


def reorder(tensors):
    return tensors | {name: in_metas_order(tensors[name], 8) for name in QUERIES_AND_KEYS}


@pytest.mark.parametrize("given", ["pair", "ours", "theirs and the base", "blend"])
def test_reordered_matrices_are_refused_by_name_unless_allowed(family, out, tmp_path, given):
    extract_residual(family.base, family.instruct, tmp_path / "ours")
    inputs = {
        "pair": family.pair,
        "ours": {"residual": tmp_path / "ours"},
        "theirs and the base": {"residual": family.residual, "base": family.base},
        "blend": family.pair | {"domain_scale": 0.5},
    }[given]
    checkpoints = [family.base, family.checkpoint] if given == "blend" else family.checkpoint
    assert not graft_checkpoint(checkpoints, out, **inputs).report.doubtful_lineage
    rewrite(family.checkpoint, reorder)
    earlier = snapshot(out)
    with pytest.raises(InputError, match=", ".join(QUERIES_AND_KEYS)):
        graft_checkpoint(checkpoints, out, **inputs)
    assert snapshot(out) == earlier
    report = graft_checkpoint(checkpoints, out, **inputs, allow_unrelated=True).report
    assert (report.unrelated, report.doubtful_lineage) == (QUERIES_AND_KEYS, True)
    assert report.warnings[-1].startswith(str(family.checkpoint))
    assert "Meta's order" in (out / "merge.log").read_text()


@pytest.mark.parametrize("name", [MATRIX, EMBEDDING])
def test_one_foreign_matrix_is_refused_also_where_it_takes_many_blocks_and_a_rule_settles_it(
    family, graft, refused, name
):
    use_architecture(family, build(intermediate_size=40_000))
    rewrite(family.checkpoint, lambda t: t[name].normal_(std=0.02))
    refused(f"1 tensor.*{name}")
    assert not graft(rules=[{"match": name, "keep": "checkpoint"}]).report.doubtful_lineage


def test_long_training_moves_every_matrix_and_none_is_named(family, graft):
    save(moved(load_whole(family.base), 0.015, 3), family.checkpoint)
    assert graft().report.unrelated == []


def test_a_matrix_so_small_that_training_turned_its_signs_is_not_refused(family, graft):
    for folder in (family.base, family.instruct):
        rewrite(folder, lambda t: t[MATRIX].mul_(0.02))
    save(moved(load_whole(family.base), 0.004, 3), family.checkpoint)
    assert graft().report.unrelated == [MATRIX]


def test_a_reordered_checkpoint_fails_alone_and_is_not_cleaned_up_even_if_allowed(merge, root, states, cli):
    rewrite(root / "checkpoint-9", reorder)
    with pytest.raises(RegraftError, match="1 failed"):
        merge()
    assert states(root) == {"checkpoint-9": "failed", "checkpoint-10": "grafted", "checkpoint-100": "grafted"}
    merge(retention={}, graft={"allow_unrelated": True})
    assert states(root) == {"checkpoint-9": "grafted", "checkpoint-10": "final", "checkpoint-100": "grafted"}
    assert "warned of its lineage" in cli("status", root)


def test_rows_are_put_back_in_order_from_any_place(family):
    expected = weights(family.checkpoint)[QUERIES_AND_KEYS[1]].flatten().clone()
    rewrite(family.checkpoint, reorder)
    view = Unshuffled(open_weights(family.checkpoint).tensors[QUERIES_AND_KEYS[1]], 8)
    for start, count in ((0, 1024), (5, 3), (31, 2), (100, 700), (1023, 1)):
        assert torch.equal(torch.frombuffer(view.read(start, count), dtype=torch.float32), expected[start:][:count])
