import json
import shutil

import pytest

from regraft import RegraftError, graft_checkpoint, verify_output
from regraft.graft.undo.record import graft_hash
from regraft.inference.local import LocalChatModel
from regraft.run.scores import read_scores
from regraft.run.tuning import PLAIN, WINNER, read_tuning
from regraft.stages.evaluate.scorer import Scorer
from regraft.stages.tune.search import Search
from tests.support import api
from tests.support.commands import wait_until
from tests.support.models import MATRIX, add_checkpoint, assert_same, flip_byte, rewrite, snapshot, weights, with_source

FEW = {"trials": 3}


@pytest.fixture
def measured(monkeypatch):
    """The half of each measuring, as it happens."""
    halves, measure = [], Scorer.measure

    def noting(scorer, candidate, **options):
        halves.append("a part" if "stops" not in (options.get("only") or ["stops"]) else options.get("half"))
        return measure(scorer, candidate, **options)

    monkeypatch.setattr(Scorer, "measure", noting)
    return halves


@pytest.fixture
def flags(family, tests):
    return ["--base", family.base, "--instruct", family.instruct, f"--set=evaluate={json.dumps(tests)}"]


@pytest.mark.full
def test_a_run_whose_grafts_fail_the_gate_is_rescued(merge, root, family, tests, states, tmp_path, cli, caplog):
    with pytest.raises(RegraftError, match="2 failed"):
        merge(evaluate=tests, retention={})
    merge(evaluate=tests, retention={}, tune={"trials": 8})
    assert "checkpoint-9 is gated: stops is 0.000" in caplog.text
    assert (set(states(root).values()), with_source(root)) == ({"gated"}, [9, 10])
    assert (root / "best").resolve() == root / "tuned"
    tuning = read_tuning(root)
    checkpoints, domain_scale, scale = tuning.trials[tuning.winner].mix
    assert 0.7 <= domain_scale <= 0.8 * scale
    assert [tuning.reported[name]["stops"].value for name in (WINNER, PLAIN)] == [1, 0]
    assert "is better than the plain graft" in tuning.verdict
    sources = [root / name for name in checkpoints]
    graft_checkpoint(sources, tmp_path / "by-hand", **family.pair, domain_scale=domain_scale, scale=scale)
    assert_same(weights(root / "tuned"), weights(tmp_path / "by-hand"))
    assert json.loads(cli("status", root, "--json"))["tuned"]["domain_scale"] == domain_scale
    assert json.loads(cli("status", root, "--json"))["best"] == "tuned"
    assert all(text in cli("status", root) for text in ("domain_loss", "\ninstruct ", "The best model is tuned"))
    page = (root / "report.html").read_text()
    assert all(text in page for text in ("Ship <strong>tuned", "Every trial of the search", ", the winner</td>"))


@pytest.mark.full
def test_it_says_so_when_the_plain_graft_wins(merge, root, tests, caplog):
    caplog.set_level("INFO")
    merge(evaluate=tests | {"gate": {}}, tune=FEW | {"keep": 0})
    assert "the winner is not better than the plain graft" in caplog.text
    assert_same(weights(root / "tuned"), weights(root / "checkpoint-10/residued"))


@pytest.mark.full
def test_the_halves_are_different_text_and_different_questions(merge, root, tests, tmp_path):
    lines = (json.dumps({"question": "w1", "answer": answer}) for answer in ("w9", "w5", "w9", "w5"))
    (tmp_path / "questions.jsonl").write_text("\n".join(lines))
    (tmp_path / "domain.txt").write_text("w1 w2 w3 w4 " * 4 + "w20 " * 16)
    merge(evaluate=tests | {"questions": str(tmp_path / "questions.jsonl")}, tune=FEW)
    tuning = read_tuning(root)
    selection, reporting = tuning.trials[tuning.winner].metrics, tuning.reported[WINNER]
    whole = read_scores(root, "tuned").metrics
    assert [each["questions"].value for each in (selection, whole, reporting)] == [1, 0.5, 0]
    assert selection["domain_loss"].value < whole["domain_loss"].value < reporting["domain_loss"].value


def test_nothing_is_scored_or_written_twice_and_a_larger_budget_carries_on(merge, root, tests, measured):
    merge(evaluate=tests, tune={"trials": 2})
    assert (measured.count("selection"), measured.count("reporting")) == (3, 3)
    written = (root / "tuned/regraft.json").stat().st_mtime_ns
    measured.clear()
    merge(evaluate=tests, tune={"trials": 2})
    assert measured == []
    merge(evaluate=tests, tune=FEW)
    assert (measured, (root / "tuned/regraft.json").stat().st_mtime_ns) == (["a part"], written)


def test_a_blend_that_cannot_win_is_dropped_and_the_search_ends_as_if_it_were_not(merge, root, tests, monkeypatch):
    merge(evaluate=tests, tune={"trials": 7})
    quick = read_tuning(root)
    shutil.rmtree(root / ".regraft/tune-v1")
    monkeypatch.setattr(Search, "_dropped", lambda *_: None)
    merge(evaluate=tests, tune={"trials": 7})
    thorough = read_tuning(root)
    assert ([trial.mix for trial in quick.trials], quick.winner) == (
        [trial.mix for trial in thorough.trials],
        thorough.winner,
    )
    assert {trial.is_dropped for trial in quick.trials} == {True, False}
    assert all(("stops" in trial.metrics) != trial.is_dropped for trial in quick.trials)
    assert len({tuple(row) for row in quick.trial_rows()}) == 1


def test_a_machine_asks_no_model_the_same_twice_and_knows_a_model_by_its_weights(
    merge, root, family, tests, tmp_path, monkeypatch
):
    asked, replies = [], LocalChatModel.replies
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(LocalChatModel, "replies", lambda *given: asked.append(given[0].name) or replies(*given))
    tests |= {"gate": {}, "quick": False}
    merge(evaluate=tests, tune={"trials": 1, "keep": 0})
    assert len(asked) == 4  # Two grafts, the base and the instruct model. The search and its winner need no more.
    first = read_scores(root, "reference-instruct").metrics
    for path in root.glob(".regraft/scores-v1/*"):
        path.unlink()
    asked.clear()
    rewrite(family.base, lambda tensors: tensors[MATRIX].view(-1)[0].add_(1e-3))
    merge(evaluate=tests)
    assert str(family.base) in asked
    assert str(family.instruct) not in asked
    assert read_scores(root, "reference-instruct").metrics == first


def test_minutes_limit_the_trials(merge, root, tests, caplog):
    with pytest.raises(RegraftError, match="tuned: the winner failed the gate"):
        merge(evaluate=tests, tune={"minutes": 1e-6})
    assert len(read_tuning(root).trials) == 1
    assert "the tuned model has only 0% of the instruct model's score for stops" in caplog.text
    assert not (root / "best").exists()


@pytest.mark.full
def test_a_killed_search_carries_on_and_is_a_flow_with_edges_and_tables(flow, server, root, flags):
    killed = flow("tune", root, *flags, "--minutes", 10)
    killed.wait_for("trial 2:")
    killed.kill_all()
    stored = {path: path.stat().st_mtime_ns for path in root.glob(".regraft/tune-v1/trials/*.json")}
    output = flow("tune", root, *flags, "--minutes", 10).finish()
    assert len(stored) >= 3
    assert stored == {path: path.stat().st_mtime_ns for path in stored}
    assert f"Try it: regraft chat {root / 'tuned'}" in output
    assert not list(root.glob("*/residued"))
    run = api.flow_run(server, root)
    assert {"trials", "winner"} <= {each["key"] for each in api.artifacts(server, run, "table")}


@pytest.mark.full
def test_cleaned_up_checkpoints_are_searched_and_a_diverged_one_is_left_out(flow_here, merge, root, family, flags):
    add_checkpoint(root, family, 11)
    merge(retention={})
    rewrite(add_checkpoint(root, family, 12), lambda tensors: tensors[MATRIX].view(-1)[700].fill_(float("nan")))
    output = flow_here("tune", root, *flags, "--minutes", 10)
    assert "checkpoint-12 is left out of the search" in output
    groups = {each.mix.checkpoints for each in read_tuning(root).trials}
    assert ("checkpoint-11", "checkpoint-10", "checkpoint-9") in groups


@pytest.mark.full
def test_a_checkpoint_that_cannot_be_rebuilt_is_named_and_stops_no_other_trial(merge, root, tests):
    tests |= {"gate": {}}
    merge(retention={})
    flip_byte(next(root.glob("checkpoint-9/residued.undo-*/corrections")), 20)
    merge(evaluate=tests, tune={"trials": 6})
    tuning = read_tuning(root)
    assert [each.mix.checkpoints for each in tuning.trials] == [("checkpoint-10",)] * 6
    assert "corrections is missing or damaged" in tuning.warnings[0]


@pytest.mark.full
@pytest.mark.parametrize("change", ["a checkpoint comes", "its checkpoint changes", "the instruct model changes"])
def test_it_is_the_best_until_its_inputs_change(merge, root, family, tests, cli, change):
    tests |= {"gate": {}}
    merge(evaluate=tests, tune=FEW)
    merge(evaluate=tests, retention={})
    assert ((root / "best").resolve(), with_source(root)) == (root / "tuned", [10])
    if change == "a checkpoint comes":
        add_checkpoint(root, family, 11)
    else:
        changed = root / "checkpoint-10" if "checkpoint" in change else family.instruct
        rewrite(changed, lambda tensors: tensors[MATRIX].mul_(1.01))
    assert "tuned: outdated" in cli("status", root)
    assert "Ship <strong>tuned" not in (root / cli("report", root).strip()).read_text()
    merge()
    assert (root / "best").resolve() != root / "tuned"
    merge(evaluate=tests, tune=FEW)
    assert (root / "best").resolve() == root / "tuned"
    # Only one that cannot be made again is kept.
    assert (root / "tuned.old-1").exists() == (change == "its checkpoint changes")


@pytest.mark.full
def test_only_the_winner_is_published_as_the_best(merge, root, tests, tmp_path, cli):
    to = tmp_path / "published"
    merge(evaluate=tests | {"gate": {}}, tune=FEW, publish={"to": str(to), "grafts": "best"}, retention={})
    assert [path.parent.name for path in to.glob("*/regraft.json")] == ["tuned"]
    assert json.loads((to / "regraft-best.json").read_text())["name"] == "tuned"
    assert "| domain scale | 0.7 |" in (to / "tuned/README.md").read_text()
    assert graft_hash(verify_output(to / "tuned")) == graft_hash(verify_output(root / "tuned"))
    assert with_source(root) == [10]
    (to / "tuned/model.safetensors").unlink()
    merge(evaluate=tests | {"gate": {}}, tune=FEW, publish={"to": str(to), "grafts": "best"})
    verify_output(to / "tuned")


@pytest.mark.full
def test_a_winner_that_fails_the_gate_fails_the_run_is_not_published_and_holds_its_source(
    merge, root, family, tests, tmp_path, cli
):
    newest = add_checkpoint(root, family, 11)
    rewrite(newest, lambda tensors: tensors["lm_head.weight"].mul_(-1))
    settings = {"evaluate": tests | {"gate": {"max": {"domain_loss": 0}}}, "publish": {"to": str(tmp_path / "to")}}
    with pytest.raises(RegraftError, match=r"1 failed[^\n]*\n  tuned: the winner failed the gate"):
        merge(**settings, tune={"trials": 8})
    assert not list(tmp_path.glob("to/*/regraft.json"))
    assert not (root / "best").exists()
    shutil.rmtree(root / ".regraft/marks-v1")
    shutil.rmtree(root / ".regraft/records", ignore_errors=True)
    for path in root.glob(".regraft/scores-v1/checkpoint-*"):
        path.unlink()
    assert "ROOT/tuned is made from it, and is held" in cli("status", root)
    cli("clean", root)
    assert 10 in with_source(root)


@pytest.mark.full
def test_a_winner_that_is_damaged_is_made_again(merge, root, tests):
    merge(evaluate=tests, tune=FEW)
    before = weights(root / "tuned")["lm_head.weight"].clone()
    (root / "tuned/model.safetensors").write_bytes(b"")
    merge(evaluate=tests, tune=FEW)
    assert weights(root / "tuned")["lm_head.weight"].equal(before)
    assert not list(root.glob("tuned.*"))


def test_a_folder_of_the_users_is_not_written_over_and_stops_no_graft(merge, root, tests):
    (root / "tuned").mkdir()
    (root / "tuned/notes.txt").write_text("mine")
    with pytest.raises(RegraftError, match="regraft did not write it"):
        merge(evaluate=tests | {"gate": {}}, tune=FEW)
    assert snapshot(root / "tuned") == {"notes.txt": b"mine"}
    assert (root / "best").resolve().name == "residued"


@pytest.mark.full
def test_a_schedule_tunes_only_once_the_trainer_has_ended(merge, root, family, tests):
    merge("scheduled", evaluate=tests, tune=FEW)
    assert not (root / "tuned").exists()
    add_checkpoint(root, family, 11, max_steps=11)
    merge("scheduled", evaluate=tests, tune=FEW)
    assert (root / "best").resolve() == root / "tuned"


def test_what_cannot_be_tuned_is_refused_before_anything_runs(cli, root, family, flags, config, tmp_path):
    (tmp_path / "one.jsonl").write_text(json.dumps({"question": "w1", "answer": "w2"}))
    for arguments, cause in (
        (flags[:4], "domain_loss needs evaluate.domain"),
        (["--residual", family.residual, flags[4]], "compares with the instruct model"),
        ([*flags, "--metric", "stopz"], "stopz is not measured"),
        ([*flags, "--metric", "arc_easy/acc"], "cannot split"),
        ([*flags, "--metric", "questions", "--questions", tmp_path / "one.jsonl"], "a question for each half"),
        ([*flags, "--trials", 0], "tune.trials"),
    ):
        assert cause in cli("tune", root, *arguments, status=2)
    assert "domain_loss needs evaluate.domain" in cli("preflight", config(tune={}), status=2)
    assert not (root / ".regraft").exists()


@pytest.mark.full
def test_a_pipeline_tunes_after_training_and_a_restart_sets_the_winner_aside(
    flow_here, server, config, tests, tmp_path
):
    path = config("train.args.max_steps=2", evaluate=tests, tune={"trials": 2})
    assert "the best is tuned" in flow_here("run", path)
    run = api.flow_run(server, tmp_path / "out")
    wait_until(lambda: {"tune", "verify tuned", "evaluate tuned"} <= api.upstream_of(server, run, "report"), 30)
    assert {"preflight", "train", "evaluate checkpoint-2"} <= api.upstream_of(server, run, "tune")
    broken = ["--set=train.retries=0", "--set=train.args.optim_args=broken", "--restart"]
    flow_here("run", path, *broken, status=1)
    assert not (tmp_path / "out/tuned").exists()
    verify_output(next(tmp_path.glob("out/set-aside/*/tuned")))
