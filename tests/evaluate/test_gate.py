import json
import shutil

import pytest
import torch

from regraft import RegraftError, verify_output
from regraft.flows.config import load_merge_config, load_run_config
from regraft.run.run_file import write_run_settings
from regraft.run.scores import Measure, Sample, read_scores, write_scores
from regraft.stages.evaluate.verdicts import gate_failures
from tests.support import api
from tests.support.browser import browser_page
from tests.support.models import assert_same, rewrite, snapshot, weights

QUICK = {"quick": True, "device": "cpu"}
HOSTILE = '<img src=x onerror="document.title=1"> $x^$ **bold**'


@pytest.fixture
def domain(tmp_path):
    (tmp_path / "domain.txt").write_text("w1 w2 w3 " * 20)
    return str(tmp_path / "domain.txt")


def test_a_damaged_residual_is_stopped_by_the_gate_and_its_checkpoints_survive(flow, server, root, family, cli, states):
    path = family.residual / "adapter_model.bin"
    residual = torch.load(path)
    torch.save(residual | {"lm_head.weight": 3000 * residual["lm_head.weight"]}, path)
    (root / "checkpoint-10").rename(root.parent / "unused")
    before = snapshot(root)
    inputs = ["--residual", family.residual, "--instruct", family.instruct]
    output = flow("merge", root, *inputs, "--cleanup", "--set", f"evaluate={json.dumps(QUICK)}").finish(1)
    assert "failed the gate, so it and its checkpoint are kept: general_loss is" in output
    assert output.count("scoring reference-instruct") == 1
    assert "failed the gate" in cli("clean", root)  # Which was not told of the evaluation.
    assert before.items() <= snapshot(root).items()
    assert set(states(root).values()) == {"gated"}
    assert not (root / "best").exists()
    assert "No graft passes the gate" in (root / "report.html").read_text()
    run = api.flow_run(server, root)
    assert "scores" in {each["key"] for each in api.artifacts(server, run, "table")}
    assert api.artifacts(server, run, "image")


@pytest.mark.full
def test_scores_pick_the_best_link_and_retentions_best(merge, root, family, domain, states):
    rewrite(root / "checkpoint-10", lambda t: t["lm_head.weight"].mul_(20))
    rewrite(root / "checkpoint-100", lambda t: t["lm_head.weight"].mul_(10))
    merge(evaluate=QUICK | {"domain": domain, "gate": {}}, retention={"checkpoints": {"best": 1}})
    assert (root / "best").resolve() == root / "checkpoint-9/residued"
    assert list(states(root).values()) == ["grafted", "final", "grafted"]
    moved = read_scores(root, "checkpoint-9").movement
    assert (moved["training"]["0"], moved["residual"]["1"]) == pytest.approx((0.05, 0.1), rel=0.1)


@pytest.mark.full
def test_a_changed_gate_is_applied_without_scoring_again(merge, root, states, caplog):
    with pytest.raises(RegraftError, match="3 failed"):
        merge(evaluate=QUICK | {"gate": {"max": {"general_loss": 0.1}}}, retention={})
    caplog.set_level("INFO")
    caplog.clear()
    assert merge(evaluate=QUICK | {"gate": {"max": {"general_loss": 9}}}, retention={}) == []
    assert "scoring" not in caplog.text
    assert list(states(root).values()) == ["final", "final", "grafted"]


def test_a_gate_that_is_still_to_come_holds_the_source(merge, root, cli):
    with pytest.raises(RegraftError, match="cannot use the device"):
        merge(evaluate={"quick": True, "device": "nowhere"}, retention={})
    assert "awaits the gate" in cli("clean", root)
    assert len(list(root.glob("*/optimizer.pt"))) == 3
    cli("clean", root, "--set", "retention.allow_gated=true")
    assert len(list(root.glob("*/optimizer.pt"))) == 1


@pytest.mark.full
def test_auto_writes_only_the_winner_records_the_curve_and_is_done(merge, root, family, domain, cli):
    settings = {
        "evaluate": QUICK | {"domain": domain},
        "graft": {"scale": "auto", "search": {"scales": [0.5, 2], "keep": 0}},
    }
    merge(**settings)
    graft = root / "checkpoint-9/residued"
    manifest = json.loads((graft / "regraft.json").read_text())
    winner = min(manifest["report"]["scale_curve"], key=lambda point: point["domain_loss"])
    assert manifest["options"]["scale"] == winner["scale"]
    assert read_scores(root, "checkpoint-9").metrics["domain_loss"].value == winner["domain_loss"]
    cli(
        "graft",
        graft.parent,
        "--out",
        root.parent / "out",
        "--base",
        family.base,
        "--instruct",
        family.instruct,
        "--scale",
        winner["scale"],
    )
    assert_same(weights(graft), weights(root.parent / "out"))
    assert merge(**settings, retention={}) == []


def test_a_metric_that_is_not_measured_is_refused_before_anything_runs(cli, root, family, config):
    assert "evaluate.domain" in cli("merge", root, "--residual", family.residual, "--scale", "auto", status=2)
    assert "stopz" in cli("preflight", config("evaluate.gate.min.stopz=1"), status=2)


@pytest.fixture
def report(merge, root, domain, cli):
    (root / "checkpoint-10").rename(root / f"checkpoint-{HOSTILE}")
    state = {"global_step": 100, "log_history": [{"step": step, "loss": 9 / step} for step in (1, 50, 100)]}
    (root / "checkpoint-100/trainer_state.json").write_text(json.dumps(state))
    merge(evaluate=QUICK | {"domain": domain}, graft={"scale": "auto", "search": {"scales": [0.5, 1]}})
    card = read_scores(root, "reference-base")
    write_scores(
        root, "reference-base", card.model_copy(update={"samples": [Sample(prompt="a", reply=HOSTILE, passed=True)]})
    )
    cli("report", root)
    return root / "report.html"


@pytest.mark.full
def test_the_report_has_every_plot_and_keeps_replies_and_names_as_text(report):
    page = report.read_text()
    assert page.count("<img ") == page.count('src="data:image/png') == 4
    assert page.count("&lt;img src=x") >= 2


@pytest.mark.full
@pytest.mark.parametrize("width", [1280, 375], ids=["laptop", "phone"])
def test_the_report_in_a_browser(report, width):
    with browser_page(width, 900) as page:
        requests = []
        page.on("request", lambda request: requests.append(request.url))
        page.goto(report.as_uri())
        assert page.evaluate("[...document.images].map(each => each.naturalWidth > 0)") == [True] * 4
        assert page.get_by_role("cell", name=HOSTILE).count() == 2
        assert (page.title(), requests) == ("regraft: run", [report.as_uri()])
        assert page.evaluate("document.documentElement.scrollWidth") <= width


def test_by_default_a_graft_whose_replies_never_stop_is_gated():
    def scores(stops):
        values = {"instructions": 0.45, "general_loss": 2.9, "stops": stops}
        return {name: Measure(value=each, low=0, high=9) for name, each in values.items()}

    assert gate_failures(None, scores(0.45), scores(0.6)) == []
    assert "stops is 0.000" in gate_failures(None, scores(0), scores(0.6))[0]


@pytest.mark.full
def test_auto_searches_again_for_a_checkpoint_that_is_cleaned_up(merge, root, domain):
    merge(retention={})
    search = {"scale": "auto", "search": {"scales": [0.5, 2], "keep": 0}}
    assert len(merge(evaluate=QUICK | {"domain": domain}, graft=search, redo_final=True)) == 3
    assert len(verify_output(root / "checkpoint-9/residued").report.scale_curve) == 2
    assert read_scores(root, "checkpoint-9").movement


@pytest.mark.full
def test_status_knows_the_verdict_of_a_run_that_holds_no_data_out(config, merge, root, cli):
    run = load_run_config(config("output_dir=run", evaluate=QUICK | {"gate": {}}))
    write_run_settings(root, run.for_run_file())
    assert run.suite(root).verdict_key() == load_merge_config(root).suite(root).verdict_key()
    shutil.rmtree(root / "checkpoint-10")
    merge()
    assert "awaits the gate" not in cli("status", root)
    assert read_scores(root, "checkpoint-9").metrics
