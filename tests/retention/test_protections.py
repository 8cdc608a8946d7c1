import pytest

from regraft.run.retention.records import protections
from regraft.run.retention.settings import RetentionSettings
from regraft.run.retention.surroundings import Own, Surroundings

IN_ORDER = {str(step): Own(step, written_ns=step) for step in (1, 2, 3, 4)}
NEWEST = {"resume": "4", "successor": "4", "newest": "4"}
CASES = {
    "the resume checkpoint": (NEWEST, "4"),
    "and all after it": (NEWEST | {"resume": "2", "successor": "2"}, "234"),
    "with nothing to resume, the newest sound one": ({"successor": "3", "newest": "4"}, "34"),
    "with no sound one, all": ({"newest": "4"}, "1234"),
    "one that was written later": (NEWEST | {"own": IN_ORDER | {"1": Own(1, written_ns=5)}}, "14"),
    "but not one of the same second": (NEWEST | {"own": IN_ORDER | {"1": Own(1, written_ns=4)}}, "4"),
    "one with no step": (NEWEST | {"own": IN_ORDER | {"1": Own(None)}}, "14"),
    "one behind a link": (NEWEST | {"own": IN_ORDER | {"2": Own(2, is_behind_link=True)}}, "24"),
    "the trainer's best": (NEWEST | {"trainers_best": {"2"}}, "24"),
    "an input of others": (NEWEST | {"inputs": {"1"}}, "14"),
    "those that await an upload": (NEWEST | {"unpublished": {"1"}, "ahead_of_backup": {"3"}}, "134"),
}


@pytest.mark.parametrize("case", CASES)
def test_what_stays_whatever_the_policy(case):
    facts, kept = CASES[case]
    assert sorted(protections(Surroundings(**{"own": IN_ORDER} | facts), RetentionSettings())) == list(kept)
