from hypothesis import given
from hypothesis import strategies as st

from regraft.run.retention.policy import Candidate, plan_cleanup
from regraft.run.retention.settings import RetentionSettings


def run_of(count, scores=()):
    scores = dict(enumerate(scores, 1))
    return [
        Candidate(str(number), number, 100, 10, scores.get(number), "resume" if number == count else None)
        for number in range(1, count + 1)
    ]


def kept(records, used=0, **settings):
    decisions = plan_cleanup(records, RetentionSettings(**settings), used)
    sources = [each.candidate.ordinal for each in decisions if not each.deletes_source]
    return sources, [each.candidate.ordinal for each in decisions if not each.deletes_graft]


def test_the_default_keeps_the_resume_checkpoint_and_every_graft():
    assert kept(run_of(3)) == ([3], [1, 2, 3])


def test_policies_combine_by_union():
    records = run_of(8, [0.1, 5, 5, 5, 5, 5, 5, 9])
    assert kept(records, checkpoints={"latest": 2, "every": 3, "best": 1})[0] == [1, 3, 6, 7, 8]
    assert kept(records, checkpoints={"best": 1}, higher_is_better=True)[0] == [8]


def test_a_checkpoint_without_a_score_might_be_the_best():
    assert kept(run_of(4, [1, None, 2, 3]), checkpoints={"best": 1})[0] == [1, 2, 4]


def test_the_last_copy_goes_only_with_its_own_setting():
    settings = {"checkpoints": {"latest": 2}, "grafts": {"latest": 1}}
    assert kept(run_of(3), **settings) == ([2, 3], [1, 3])
    assert kept(run_of(3), **settings, prune_final_grafts=True) == ([2, 3], [3])


def test_a_budget_takes_the_oldest_training_state_first_and_no_more_than_it_needs():
    assert kept(run_of(4), 440, checkpoints={"latest": 4}, disk_budget=250) == ([3, 4], [1, 2, 3, 4])
    assert kept(run_of(4), 440, checkpoints={"latest": 4}, disk_budget=1) == ([4], [1, 2, 3, 4])


keeps = st.fixed_dictionaries({"latest": st.integers(1, 3), "best": st.integers(0, 2), "every": st.integers(1, 5)})
reasons, sizes = st.sampled_from([None, None, "a reason"]), st.sampled_from([None, 10, 100])


@given(
    st.lists(st.tuples(sizes, sizes, st.none() | st.floats(0, 1), reasons, reasons), max_size=12),
    st.builds(
        RetentionSettings,
        checkpoints=keeps,
        grafts=st.none() | keeps,
        disk_budget=st.none() | st.integers(1, 500),
        prune_final_grafts=st.booleans(),
    ),
)
def test_no_settings_override_a_protection(facts, settings):
    records = [Candidate(str(number), number, *each) for number, each in enumerate(facts, 1)]
    for decision in plan_cleanup(records, settings, 1000):
        record = decision.candidate
        assert not (record.protected and decision.freed)
        assert not (record.held and decision.deletes_source)
        if decision.deletes_graft and not settings.prune_final_grafts:
            assert decision.source_stays
