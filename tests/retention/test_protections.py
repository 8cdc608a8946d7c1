import pytest

from regraft.run.retention.candidates import protections
from regraft.run.retention.facts import CleanupFacts, OwnFiles

IN_ORDER = {str(step): OwnFiles(step, written_ns=step) for step in (1, 2, 3, 4)}
NEWEST = {"resume": "4", "newest_sound": "4", "newest": "4"}
CASES = {
    "the resume checkpoint": (NEWEST, "4"),
    "and all after it": (NEWEST | {"resume": "2", "newest_sound": "2"}, "234"),
    "with nothing to resume, the newest sound one": ({"newest_sound": "3", "newest": "4"}, "34"),
    "with no sound one, all": ({"newest": "4"}, "1234"),
    "one that was written later": (NEWEST | {"own": IN_ORDER | {"1": OwnFiles(1, written_ns=5)}}, "14"),
    "but not one of the same second": (NEWEST | {"own": IN_ORDER | {"1": OwnFiles(1, written_ns=4)}}, "4"),
    "one with no step": (NEWEST | {"own": IN_ORDER | {"1": OwnFiles(None)}}, "14"),
    "one behind a link": (NEWEST | {"own": IN_ORDER | {"2": OwnFiles(2, is_behind_link=True)}}, "24"),
    "the trainer's best": (NEWEST | {"trainers_best": {"2"}}, "24"),
    "an input of others": (NEWEST | {"inputs": {"1"}}, "14"),
}


@pytest.mark.parametrize("case", CASES)
def test_what_stays_whatever_the_policy(case):
    facts, kept = CASES[case]
    assert sorted(protections(CleanupFacts(**{"own": IN_ORDER} | facts), {})) == list(kept)


def test_what_a_stage_holds_stays_with_its_reason():
    reasons = protections(CleanupFacts(IN_ORDER, **NEWEST), {"1": "it awaits an upload"})
    assert (sorted(reasons), reasons["1"]) == (["1", "4"], "it awaits an upload")
