import itertools

import pytest
from hypothesis import given
from hypothesis import strategies as st

from regraft.run.ranking import Criteria, shares_kept
from regraft.run.scores import Measure
from regraft.run.tuning import PLAIN, WINNER, Mix, Trial, rank_trials
from regraft.stages.evaluate.plots import front
from regraft.stages.evaluate.prompts import KINDS, PROMPTS
from regraft.stages.evaluate.suite import half_of
from regraft.stages.tune.space import Space, groups_of
from regraft.stages.tune.verdict import verdict

NAMES = [f"c{step}" for step in range(8, 0, -1)]


def search(space, ranked, most=1000):
    tried = []
    while len(tried) < most and (mix := space.next_mix(tried, max(tried, key=ranked, default=None))):
        tried.append(mix)
    return tried


@given(st.floats(0.15, 1.2))
def test_twelve_trials_come_close_to_where_the_chat_breaks(edge):
    def ranked(mix):
        kept = min(1, 0.95 - 2 * (mix.domain_scale - edge))
        return min(kept, 0.95), mix.domain_scale

    tried = search(Space(Mix(("c8",), 1, 1), groups_of(NAMES[:3], None), has_base=True), ranked, 12)
    assert tried[0] == Mix(("c8",), 1, 1)
    assert edge - 0.08 <= max(tried, key=ranked).domain_scale <= edge + 1e-9


def test_a_search_with_no_limit_ends_tries_nothing_twice_and_moves_along_every_axis():
    def ranked(mix):
        return -abs(mix.domain_scale - 0.6) - abs(mix.scale - 1.2) + (len(mix.checkpoints) == 4)

    tried = search(Space(Mix(("c8",), 1, 1), groups_of(NAMES, None), has_base=True), ranked)
    assert len(set(tried)) == len(tried) < 40
    checkpoints, *scales = max(tried, key=ranked)
    assert (checkpoints, scales) == (tuple(NAMES[:4]), pytest.approx([0.6, 1.2], abs=0.03))


def test_without_a_base_the_domain_scale_stays():
    tried = search(Space(Mix(("c8",), 1, 1), groups_of(NAMES, "c2"), has_base=False), lambda mix: mix.scale)
    assert {each.domain_scale for each in tried} == {1}
    assert {len(each.checkpoints) for each in tried} == {1, 2, 4, 8}
    assert ("c2",) in {each.checkpoints for each in tried}


def trials_of(*figures, gated=()):
    """Each has a domain scale, a scale, and the values of its metrics."""
    return [
        Trial.model_construct(
            mix=Mix(("c",), domain_scale, scale),
            metrics=measures(values),
            gate_failures=["stops"] * (domain_scale in gated),
        )
        for domain_scale, scale, values in figures
    ]


def measures(values):
    return {name: Measure(value=value, low=0, high=9) for name, value in values.items()}


@pytest.mark.parametrize(
    ("chosen", "gated", "winner", "is_good"),
    [
        ({}, (), 0.7, True),
        ({"keep_gain": 0}, (), 0.4, True),
        ({"keep_gain": 1}, (), 1, True),
        ({"keep": 0.8}, (), 1, True),
        ({}, (1, 0.7), 0.7, False),
    ],
)
def test_a_blend_that_chats_well_because_it_knows_nothing_does_not_win(chosen, gated, winner, is_good):
    figures = ((1, 0.875, 0.83), (0.7, 0.75, 0.9), (0.4, 0.125, 0.96))
    trials = trials_of(
        *((scale, 1, {"knowledge": known, "stops": kept}) for scale, known, kept in figures), gated=gated
    )
    first = rank_trials(trials, measures({"knowledge": 0.125, "stops": 1}), Criteria(**{"keep": 0.95} | chosen))[0]
    assert (first.name.domain_scale, not first.objections) == (winner, is_good)


def test_a_loss_that_is_low_only_for_lack_of_the_residual_is_not_demanded():
    trials = trials_of((1, 1, {"domain_loss": 2.95, "stops": 1}), (1, 0.7, {"domain_loss": 2.7, "stops": 0.6}))
    first = rank_trials(trials, measures({"domain_loss": 3, "stops": 1}), Criteria(keep=0.95))[0]
    assert (first.name.scale, first.objections) == (1, [])


@given(st.floats(0.41, 0.99))
def test_halving_ends_just_above_where_the_knowledge_fades(edge):
    space = Space(Mix(("c",), 1, 1), [], has_base=True)
    has_learned = {Mix(("c",), scale, 1): scale > edge for scale in (1, 0.7, 0.4)}
    while mix := space.between(has_learned):
        assert mix not in has_learned
        has_learned[mix] = mix.domain_scale > edge
    assert min(mix.domain_scale for mix, learned in has_learned.items() if learned) - edge <= 0.03
    assert len(has_learned) <= 7


def test_the_halves_share_no_prompt_and_each_has_every_kind():
    selection, reporting = (half_of(PROMPTS, half, KINDS) for half in ("selection", "reporting"))
    assert sorted(each.text for each in selection + reporting) == sorted(each.text for each in PROMPTS)
    assert [each.check.func for each in selection] == [each.check.func for each in reporting]


def test_a_loss_is_kept_by_staying_low():
    reference = {"general_loss": 2, "stops": 0.5, "instructions": 0}
    values = {"general_loss": 4, "stops": 0.4, "instructions": 0}
    assert shares_kept(values, reference, reference) == {"general_loss": 0.5, "stops": 0.8}


@pytest.mark.parametrize(
    ("winner", "plain", "expected"),
    [
        (
            (2.5, 0.6),
            (2.3, 0.1),
            "is better than the plain graft on the reporting half: its score for instructions is 0.600",
        ),
        (
            (2.0, 0.6),
            (2.3, 0.6),
            "is better than the plain graft on the reporting half: its score for domain_loss is 2.000",
        ),
        ((2.25, 0.6), (2.3, 0.6), "on the reporting half may be chance: its score for domain_loss"),
        ((2.4, 0.6), (2.3, 0.6), "not better than the plain graft on the reporting half: its score for domain_loss"),
        ((2.0, 0.4), (2.3, 0.6), "not better than the plain graft on the reporting half: its score for instructions"),
    ],
)
def test_the_verdict_goes_by_the_reporting_half(winner, plain, expected):
    def metrics(values):
        named = zip(("domain_loss", "instructions"), values, strict=True)
        return {name: Measure(value=each, low=each - 0.1, high=each + 0.1) for name, each in named}

    reported = {WINNER: metrics(winner), PLAIN: metrics(plain), "instruct": metrics((3, 0.6))}
    assert expected in verdict(reported, Criteria(keep=0.95), is_plain=False)


@given(st.lists(st.tuples(st.integers(0, 5), st.integers(0, 5)), min_size=1))
def test_the_front_is_what_nothing_beats_on_both_axes(points):
    beaten = {a for a, b in itertools.product(points, repeat=2) if a != b and b[0] <= a[0] and b[1] >= a[1]}
    assert front(points, wants_high_x=False) == sorted({*points} - beaten)
