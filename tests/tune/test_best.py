"""What is called best has learned and still chats, and every command means the same model by it."""

import json
import shutil
from functools import partial

import pytest

from regraft import RegraftError, verify_output
from regraft.core.keys import key_of
from regraft.graft.settings import SearchSettings
from regraft.run.scores import linked_best, read_scores
from regraft.run.tuning import read_tuning
from tests.support.llama_cpp import stand_in
from tests.support.models import with_source
from tests.support.talking import add_taught_checkpoint, write_questions


@pytest.fixture(autouse=True)
def no_plots(monkeypatch):
    """Drawing them takes longer than all else in these runs."""
    monkeypatch.setattr("regraft.stages.evaluate.plots.plots", lambda overview: {})


@pytest.fixture
def root(tmp_path):
    return tmp_path / "run"


@pytest.fixture
def add(root, family):
    return partial(add_taught_checkpoint, root, family)


@pytest.fixture
def asked(tests, tmp_path):
    """An `evaluate` section with questions and domain text."""
    return tests | {"questions": write_questions(tmp_path)}


@pytest.fixture
def to(tmp_path):
    return tmp_path / "published"


@pytest.fixture
def llama(tmp_path, monkeypatch):
    monkeypatch.setenv("LLAMA_CPP", str(stand_in(tmp_path / "llama.cpp")))


@pytest.fixture
def tune(flow_here, root, family):
    def run(status=0, **sections):
        settings = (f"--set={name}={json.dumps(value)}" for name, value in sections.items())
        return flow_here("tune", root, "--base", family.base, "--instruct", family.instruct, *settings, status=status)

    return run


def published(to):
    return sorted(path.parent.name for path in to.glob("*/regraft.json"))


def published_best(to):
    return json.loads((to / "regraft-best.json").read_text())["name"]


def exported(root):
    return sorted(path.relative_to(root).parts[0] for path in root.rglob("regraft-export.json"))


def answered(root, name):
    return read_scores(root, name).metrics["questions"].value


@pytest.mark.parametrize("has_domain", [True, False])
def test_the_questions_decide_for_the_link_chat_retention_export_and_publishing(
    merge, add, root, asked, to, cli, llama, has_domain
):
    add(1, domain=1.2), add(2, knows_from=0.5), add(3, domain=1.1), add(4)
    merge(
        evaluate=asked | ({} if has_domain else {"domain": []}),
        export={"grafts": "best"},
        publish={"to": str(to), "grafts": "best"},
        retention={"checkpoints": {"best": 1}},
    )
    assert [linked_best(root)] == [published_best(to)] == published(to) == exported(root) == ["checkpoint-2"]
    assert with_source(root) == [2, 4]
    assert "w5 w9" in cli("chat", root, "-p", "w1", "--max-new-tokens=3")


def test_best_by_and_retentions_metric_keep_their_meaning(merge, add, root, asked):
    add(1, rambles_from=0.5, domain=1.2), add(2, knows_from=0.5, domain=0.9), add(3, domain=0.1), add(4)
    asked |= {"gate": {}}
    merge(evaluate=asked | {"best_by": "domain_loss"})
    assert linked_best(root) == "checkpoint-1"
    merge(evaluate=asked, retention={"checkpoints": {"best": 1}, "metric": "domain_loss", "higher_is_better": True})
    assert (linked_best(root), with_source(root)) == ("checkpoint-2", [3, 4])


def test_a_graft_that_chats_beats_one_that_only_passes_a_lenient_gate(merge, add, root, tests):
    add(1, domain=0.8), add(2, rambles_from=0.5)
    merge(evaluate=tests | {"gate": {"max": {"general_loss": 9}}})
    assert linked_best(root) == "checkpoint-1"


@pytest.mark.parametrize("gate", [None, {}])
def test_a_graft_that_chats_because_it_has_learned_nothing_is_not_the_best(merge, add, root, asked, to, cli, gate):
    add(1), add(2, knows_from=0.5, rambles_from=0.5)
    with pytest.raises(RegraftError, match="no model has learned, still chats and passes the gate"):
        merge(evaluate=asked | {"gate": gate}, publish={"to": str(to), "grafts": "best"})
    assert (linked_best(root), published(to)) == (None, [])
    assert "regraft tune" in cli("chat", root, "-p", "w1", status=1)


@pytest.mark.full
@pytest.mark.parametrize("gate", [None, {}])
def test_tune_fails_if_every_blend_that_chats_has_forgotten(tune, add, root, asked, to, cli, llama, gate):
    add(1, knows_from=0.8, rambles_from=0.6)
    output = tune(1, evaluate=asked | {"gate": gate}, tune={"trials": 7}, export={}, publish={"to": str(to)})
    assert "no model has learned, still chats and passes the gate" in output
    assert (linked_best(root), published(to), exported(root)) == (None, [], [])
    assert json.loads(cli("status", root, "--json"))["tuned"]["state"] == "gated"
    cli("chat", root, "-p", "w1", status=1)


@pytest.mark.full
def test_tune_fails_if_nothing_was_learned_unless_the_user_asks_for_no_gain(merge, tune, add, root, asked):
    add(1)
    merge(evaluate=asked)
    assert "no better than the instruct model's" in tune(1, evaluate=asked, tune={"trials": 2})
    assert linked_best(root) is None
    tune(evaluate=asked, tune={"trials": 2, "keep_gain": 0})
    assert linked_best(root) == "tuned"


@pytest.mark.full
def test_tune_finds_a_narrow_range_in_which_the_model_knows_and_chats(tune, add, root, asked):
    add(1, knows_from=0.73, rambles_from=0.8)
    tune(evaluate=asked, tune={"trials": 6})
    tuning = read_tuning(root)
    assert 0.73 < tuning.trials[tuning.winner].mix.domain_scale < 0.8
    assert (linked_best(root), answered(root, "tuned")) == ("tuned", 1)


def test_the_tuned_model_loses_to_a_graft_that_the_search_did_not_reach(merge, add, root, asked, to):
    add(1, knows_from=0.5), add(2, knows_from=0.5, domain=0.3)
    settings = {"evaluate": asked | {"questions": None}, "publish": {"to": str(to), "grafts": "best"}}
    merge(**settings, tune={"trials": 2})
    assert [linked_best(root)] == published(to) == ["checkpoint-1"]


@pytest.mark.full
def test_the_tuned_model_beats_a_graft_that_learned_more_and_only_passes_the_gate(merge, add, root, tests):
    add(1, rambles_from=0.8)
    merge(evaluate=tests | {"gate": {}, "best_by": "domain_loss"}, tune={"trials": 2})
    assert linked_best(root) == "tuned"


def test_scores_on_another_text_are_not_compared_with_the_tuned_models(merge, tune, add, root, tests, tmp_path):
    add(1)
    merge(evaluate=tests)
    (tmp_path / "harder.txt").write_text("w1 w2 w3 w4 w20 w21 " * 30)
    tune(evaluate=tests | {"domain": str(tmp_path / "harder.txt")}, tune={"trials": 1})
    assert linked_best(root) == "tuned"


def test_scale_auto_goes_by_the_questions_unless_a_metric_is_named(merge, add, root, asked):
    add(1, knows_from=0.9), add(2, knows_from=1.1)
    scales = {"scales": [1, 0.8]}
    merge(evaluate=asked, graft={"scale": "auto", "search": scales})
    assert [verify_output(each).options.scale for each in sorted(root.glob("*/residued"))] == [1, 0.8]
    named = {"scale": "auto", "search": scales | {"metric": "domain_loss"}}
    assert merge(evaluate=asked, graft=named) == ["checkpoint-1", "checkpoint-2"]
    manifest = verify_output(root / "checkpoint-2/residued")
    assert manifest.options.scale == min(manifest.report.scale_curve, key=lambda point: point["domain_loss"])["scale"]


@pytest.mark.full
def test_a_plain_merge_fails_while_every_model_has_failed_an_earlier_gate(merge, tune, add, root, tests):
    add(1, rambles_from=0.8), add(2, rambles_from=0.8)
    for settings in ({"evaluate": tests}, {}):
        with pytest.raises(RegraftError, match="none is the best"):
            merge(**settings)
    tune(1, evaluate=tests, tune={"trials": 1})
    with pytest.raises(RegraftError, match="none is the best"):
        merge()
    tune(evaluate=tests, tune={"trials": 2})
    merge()
    assert linked_best(root) == "tuned"


@pytest.mark.full
@pytest.mark.parametrize("grafts", ["all", "best"])
def test_tune_exports_publishes_and_backs_up(merge, tune, add, root, tests, to, tmp_path, llama, grafts):
    add(1, domain=0.7), add(2, rambles_from=0.9)
    with pytest.raises(RegraftError, match="failed the gate"):
        merge(evaluate=tests)
    add(3, rambles_from=0.9)
    publish = {"to": str(to), "grafts": grafts, "backup": str(tmp_path / "backup")}
    tune(evaluate=tests, tune={"trials": 4}, export={"grafts": grafts}, publish=publish)
    assert published(to) == ["checkpoint-1"] * (grafts == "all") + ["tuned"]
    assert (to / "tuned/gguf/BF16.gguf").read_bytes() == (root / "tuned.export/BF16.gguf").read_bytes()
    assert list(tmp_path.glob("backup/**/checkpoint-3*"))
    assert (with_source(root), (root / "checkpoint-3/residued").exists()) == ([1, 2, 3], False)


def test_tune_does_not_wait_for_an_export_that_only_an_earlier_merge_asked_for(merge, tune, add, tests, to, llama):
    add(1)
    merge(export={})
    tune(evaluate=tests, tune={"trials": 1}, publish={"to": str(to)})
    assert published(to) == ["checkpoint-1", "tuned"]


def test_the_destination_names_the_best_again_when_an_earlier_one_comes_back(merge, add, asked, to):
    add(1, knows_from=0.5), add(2, domain=1.2)
    for best_by, best in ((None, "checkpoint-1"), ("domain_loss", "checkpoint-2"), (None, "checkpoint-1")):
        merge(evaluate=asked | {"best_by": best_by}, publish={"to": str(to), "grafts": "best"})
        assert published_best(to) == best


@pytest.mark.parametrize(
    ("earlier", "later", "best"),
    [
        ({"domain": 0.8}, {"rambles_from": 0.5}, "checkpoint-1"),
        ({"rambles_from": 0.5}, {"domain": 0.8}, "checkpoint-2"),
        ({"domain": 1}, {"domain": 0.8}, "checkpoint-1"),
    ],
)
def test_a_winner_that_is_only_at_the_destination_is_ranked_like_any_other(
    merge, add, root, tests, to, earlier, later, best
):
    settings = {"evaluate": tests | {"gate": {}}, "publish": {"to": str(to), "grafts": "best"}}
    lost = add(1, **earlier)
    merge(**settings)
    shutil.rmtree(lost)
    add(2, **later)
    merge(**settings)
    assert published_best(to) == best


def test_a_winner_at_the_destination_that_was_marked_otherwise_is_compared_by_its_losses(merge, add, root, tests, to):
    settings = {"evaluate": tests | {"gate": {}}, "publish": {"to": str(to), "grafts": "best"}}
    lost = add(1, domain=1)
    merge(**settings)
    shutil.rmtree(lost)
    stored = json.loads((to / "regraft-best.json").read_text())
    del stored["marking"]
    stored["metrics"]["stops"]["value"] = 0  # If this counted, the later graft would win.
    (to / "regraft-best.json").write_text(json.dumps(stored))
    add(2, domain=0.8)
    merge(**settings)
    assert published_best(to) == "checkpoint-1"


def as_release_0_1_stored_it(root, tune=None):
    """Rewrites the verdicts and the search of a run that had questions and domain text, and no `best_by`."""
    for path in root.glob(".regraft/scores-v1/*.json"):
        scores = json.loads(path.read_text())
        del scores["best_by"], scores["instruct"]
        path.write_text(json.dumps(scores | {"ranked_by": "domain_loss" if scores["judged_with"] else ""}))
    if tune:
        tuning = json.loads((path := root / ".regraft/tune-v1/result.json").read_text())
        del tuning["criteria"], tuning["is_lenient"]
        key = key_of([tune, read_scores(root, "tuned").judged_with, 1, 1])
        path.write_text(json.dumps(tuning | {"settings": key, "metric": "domain_loss", "keep": 0.95}))


def times(root):
    stored = [*root.glob(".regraft/*e*-v1/**/*.json"), *root.rglob("regraft.json")]
    return {path: path.stat().st_mtime_ns for path in stored}


def test_an_earlier_releases_auto_grafts_and_scores_stand_and_are_ranked_anew(merge, add, root, asked, monkeypatch):
    add(1), add(2, knows_from=0.5, domain=0.8), add(3, knows_from=0.5, rambles_from=0.5)
    settings = {"evaluate": asked | {"gate": {}}, "graft": {"scale": "auto", "search": {"scales": [1]}}}
    with monkeypatch.context() as patch:
        search = '{"scales":[1.0],"keeping":["instructions","stops"],"keep":0.95,"metric":"domain_loss"}'
        patch.setattr(SearchSettings, "as_option", lambda settings: search)
        merge(**settings)
    as_release_0_1_stored_it(root)
    (root / "best").unlink()
    before = times(root)
    merge(**settings)
    assert (times(root), linked_best(root)) == (before, "checkpoint-2")


@pytest.mark.full
@pytest.mark.parametrize("written", [{}, {"keep_gain": 0.5}])
def test_an_earlier_releases_winner_that_is_still_right_stands(merge, add, root, asked, written):
    add(1, knows_from=0.5, rambles_from=0.8)
    merge(evaluate=asked, tune={"trials": 2})
    as_release_0_1_stored_it(root, {"trials": 2} | written)
    before = times(root)
    merge(evaluate=asked, tune={"trials": 2} | written)
    assert (times(root), linked_best(root)) == (before, "tuned")


@pytest.mark.full
def test_an_earlier_releases_winner_that_has_forgotten_is_no_longer_best_and_is_replaced(merge, add, root, asked, cli):
    add(1, knows_from=0.75, rambles_from=0.9)
    merge(evaluate=asked, tune={"trials": 3, "metric": "domain_loss"})
    as_release_0_1_stored_it(root, {"trials": 3})
    assert answered(root, "tuned") == 0
    cli("chat", root, "-p", "w1", status=1)
    merge(evaluate=asked, tune={"trials": 3})
    assert (linked_best(root), answered(root, "tuned")) == ("tuned", 1)
