from dataclasses import replace

import pytest

from regraft.graft.manifest import InputRecord, Manifest, Report
from regraft.graft.options import GraftOptions
from regraft.graft.undo.record import UndoRecord
from regraft.run.classify import classify
from regraft.run.facts import Facts, GraftFacts, GraftFailure
from regraft.run.spec import GraftSpec

RESIDUAL = {"residual": InputRecord("/r", "r")}
WANTED = GraftSpec(RESIDUAL, GraftOptions())
MANIFEST = Manifest("graft", "", {"checkpoint": InputRecord("/c", "c"), **RESIDUAL}, GraftOptions(), {}, Report())
GRAFT = GraftFacts(True, MANIFEST, is_read_back=True)
RECORDED = replace(GRAFT, undo_record=UndoRecord("c", "g", RESIDUAL, "model.safetensors", False, {}, {}))
HALF_SCALE = replace(MANIFEST, options=GraftOptions(0.5))
WHOLE = {"fingerprint": "c", "saved": {"model.safetensors"}}
ANOTHER = WHOLE | {"fingerprint": "other"}
GONE = {"fingerprint": "none", "why_incomplete": "no weights"}
PARTLY_WRITTEN = GONE | {"saved": {"model.safetensors"}}

STATES = {
    "no graft": ("pending", WHOLE, {}),
    "done": ("grafted", WHOLE, {"graft": GRAFT}),
    "other settings": ("pending", WHOLE, {"graft": replace(GRAFT, manifest=HALF_SCALE)}),
    "saved again since": ("pending", ANOTHER, {"graft": RECORDED, "cleaned": {"c"}}),
    "edited": ("pending", WHOLE, {"graft": replace(GRAFT, edited=("config.json",))}),
    "flawed": ("pending", WHOLE, {"graft": replace(GRAFT, flaw="short")}),
    "another run under old marks": ("pending", ANOTHER, {"cleaned": {"c"}, "pruned": {"c"}}),
    "its source is put back": ("grafted", WHOLE, {"graft": RECORDED, "cleaned": {"c"}}),
    "a pruned graft is put back": ("final", GONE, {"graft": RECORDED, "pruned": {"c"}}),
    "a fault with today's inputs": ("failed", WHOLE, {"failure": GraftFailure(key=WANTED.key("c"), message="shapes")}),
    "a fault with others": ("pending", WHOLE, {"failure": GraftFailure(key="c-other", message="shapes")}),
    "cleaned up": ("final", GONE, {"graft": RECORDED}),
    "cleaned up by hand": ("final", GONE, {"graft": GRAFT}),
    "cleaned up, with other settings": ("final", GONE, {"graft": replace(RECORDED, manifest=HALF_SCALE)}),
    "cleaned up and edited": ("final", GONE, {"graft": replace(RECORDED, edited=("config.json",))}),
    "only what clean-up left looks whole": ("final", {"fingerprint": "left"}, {"graft": GRAFT, "cleaned": {"c"}}),
    "a new save has begun": ("incomplete", PARTLY_WRITTEN, {"graft": RECORDED, "has_newer_weights": True}),
    "cleaned up and flawed": ("damaged", GONE, {"graft": replace(RECORDED, flaw="short")}),
    "no manifest": ("legacy", GONE, {"graft": GraftFacts(True), "cleaned": {"c"}}),
    "being written": ("incomplete", PARTLY_WRITTEN, {}),
    "being written under old marks": ("incomplete", PARTLY_WRITTEN, {"cleaned": {"c"}, "pruned": {"c"}}),
    "its graft was pruned": ("pruned", WHOLE, {"pruned": {"c"}}),
    "pruned with no graft": ("pruned", GONE, {"cleaned": {"c"}}),
    "half pruned": ("pruned", GONE, {"graft": replace(GRAFT, flaw="missing"), "pruned": {"c"}}),
    "a later release's": ("refused", WHOLE, {"graft": GraftFacts(True, refusal="Upgrade it")}),
}


@pytest.mark.parametrize("case", STATES)
def test_the_state_follows_from_the_facts(case):
    state, source, more = STATES[case]
    verdict = classify(Facts(**source, **more), WANTED)
    assert (verdict.state, verdict.remnants) == (state, ())


def test_one_that_is_not_whole_is_damaged_once_a_later_step_is_there():
    assert classify(Facts(**PARTLY_WRITTEN), WANTED, has_later_step=True).state == "damaged"


def test_only_what_was_listed_is_a_remnant_and_not_beside_a_new_save():
    listed = {"graft": RECORDED, "deleting": ("optimizer.pt",)}
    assert classify(Facts(**GONE, **listed), WANTED).remnants == ("optimizer.pt",)
    assert classify(Facts(**PARTLY_WRITTEN, **listed), WANTED).remnants == ()


def test_a_graft_is_done_only_once_it_is_read_back():
    assert not classify(Facts(**WHOLE, graft=GRAFT), WANTED).awaits_read_back
    assert classify(Facts(**WHOLE, graft=replace(GRAFT, is_read_back=False)), WANTED).awaits_read_back
