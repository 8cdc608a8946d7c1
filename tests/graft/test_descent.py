import pytest
import torch

from regraft import extract_residual, graft_checkpoint
from regraft.weights.index import open_weights
from regraft.weights.views import Unshuffled
from tests.support.models import EMBEDDING, MATRIX, build, load_whole, moved, rewrite, save, use_architecture, weights
from tests.support.trainers import in_metas_order

QUERIES_AND_KEYS = [f"model.layers.{layer}.self_attn.{each}_proj.weight" for layer in (0, 1) for each in "kq"]


def reorder(tensors):
    return tensors | {name: in_metas_order(tensors[name], 8) for name in QUERIES_AND_KEYS}


@pytest.mark.parametrize("given", ["pair", "ours", "theirs and the base", "blend"])
def test_reordered_matrices_are_named(family, out, tmp_path, given):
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
    report = graft_checkpoint(checkpoints, out, **inputs).report
    assert (report.unrelated, report.doubtful_lineage) == (QUERIES_AND_KEYS, True)
    assert report.warnings[-1].startswith(str(family.checkpoint))
    assert "Meta's order" in (out / "merge.log").read_text()


@pytest.mark.parametrize("name", [MATRIX, EMBEDDING])
def test_one_foreign_matrix_is_named_also_where_it_takes_many_blocks_and_a_rule_settles_it(family, graft, name):
    use_architecture(family, build(intermediate_size=40_000))
    rewrite(family.checkpoint, lambda t: t[name].normal_(std=0.02))
    assert graft().report.unrelated == [name]
    assert not graft(rules=[{"match": name, "keep": "checkpoint"}]).report.doubtful_lineage


def test_long_training_moves_every_matrix_and_none_is_named(family, graft):
    save(moved(load_whole(family.base), 0.015, 3), family.checkpoint)
    assert graft().report.unrelated == []


def test_such_a_checkpoint_is_not_cleaned_up(merge, root, states, cli):
    rewrite(root / "checkpoint-9", reorder)
    merge(retention={})
    assert states(root) == {"checkpoint-9": "grafted", "checkpoint-10": "final", "checkpoint-100": "grafted"}
    assert "warned of its lineage" in cli("status", root)


def test_rows_are_put_back_in_order_from_any_place(family):
    expected = weights(family.checkpoint)[QUERIES_AND_KEYS[1]].flatten().clone()
    rewrite(family.checkpoint, reorder)
    view = Unshuffled(open_weights(family.checkpoint).tensors[QUERIES_AND_KEYS[1]], 8)
    for start, count in ((0, 1024), (5, 3), (31, 2), (100, 700), (1023, 1)):
        assert torch.equal(torch.frombuffer(view.read(start, count), dtype=torch.float32), expected[start:][:count])
