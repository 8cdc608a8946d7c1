import pytest
from hypothesis import given
from hypothesis import strategies as st

from regraft.run.ranking import Contender, Criteria, rank
from regraft.run.scores import TUNED, Measure, Scores, best_of

INSTRUCT = {"questions": 0.05, "knowledge": 0.05, "domain_loss": 3.0, "instructions": 0.5, "stops": 0.8}


def scored(kept=1.0, *, criteria=None, best_by=None, gated=False, **values):
    values |= {"instructions": kept * INSTRUCT["instructions"], "stops": INSTRUCT["stops"]}
    return Scores(
        metrics={name: Measure(value=value, low=0, high=9) for name, value in values.items()},
        gate_failures=["it is broken"] * gated,
        best_by=best_by,
        instruct=INSTRUCT,
        criteria=criteria,
    )


def tuned(kept, **values):
    return scored(kept, criteria=Criteria(keep=0.95), **values)


def test_it_goes_by_the_questions_then_by_knowledge_then_by_the_domain_loss_and_else_takes_the_newest():
    figures = {"a": (0.9, 0.6, 2.2), "b": (0.6, 0.9, 2.2), "c": (0.6, 0.6, 2.0), "d": (0.6, 0.6, 2.2)}
    named = {
        name: [*zip(("questions", "knowledge", "domain_loss"), values, strict=True)] for name, values in figures.items()
    }
    bests = [best_of({name: scored(**dict(values[left:])) for name, values in named.items()}) for left in range(4)]
    assert bests == ["a", "b", "c", "d"]


@pytest.mark.parametrize(
    ("models", "best"),
    [
        # Among grafts that chat well, a few prompts do not outweigh what was learned.
        ({"a": scored(1, questions=0.6), "b": scored(0.9, questions=0.9)}, "b"),
        ({"a": scored(0.9, questions=0.6), "b": scored(0.55, questions=0.9)}, "a"),
        ({"a": scored(1, questions=0.3), "b": scored(0.55, questions=0.9)}, "b"),
        ({"a": scored(1, questions=0.3), "b": scored(0.2, questions=0.9, gated=True)}, None),
        ({"a": scored(1, domain_loss=2.5), "b": scored(0, domain_loss=9, gated=True)}, "a"),
        ({"a": scored(1, domain_loss=3.0001), "b": scored(0, domain_loss=2.9999, gated=True)}, "a"),
        ({"a": scored(1), "b": scored(0.8), "c": scored(0.6)}, "b"),
        # The tuned model competes.
        ({"a": scored(0.55, questions=0.9), TUNED: tuned(0.9, questions=0.7)}, TUNED),
        ({"a": scored(0.96, questions=0.7), TUNED: tuned(0.55, questions=0.9)}, "a"),
        ({"a": scored(0.96, questions=0.9), TUNED: tuned(1, questions=0.7)}, "a"),
        ({"a": scored(0.8, questions=0.88), TUNED: tuned(1, questions=0)}, "a"),
        ({"a": scored(0.83, knowledge=0.875), TUNED: tuned(0.9, knowledge=0.875)}, TUNED),
        ({"a": scored(questions=0.5), TUNED: tuned(1, questions=0.5)}, TUNED),
        ({"a": scored(domain_loss=2.4999), TUNED: tuned(1, domain_loss=2.5)}, TUNED),
        ({"a": scored(domain_loss=2.49), TUNED: tuned(1, domain_loss=2.5)}, "a"),
        # With `best_by`, that alone ranks the grafts that pass the gate.
        ({"a": scored(1, questions=0.8), "b": scored(0.55, questions=0.9, best_by="questions")}, "b"),
        ({"a": scored(1, questions=0), "b": scored(0.9, questions=0.9, best_by="instructions")}, "a"),
    ],
)
def test_the_best_has_learned_and_still_chats(models, best):
    assert best_of(models) == best


def test_with_no_instruct_model_the_contenders_stand_for_it():
    values = {"a": (0, 0.9), "b": (0.8, 0.6), "c": (0.9, 0.1)}
    contenders = {name: Contender({"questions": known, "stops": stops}) for name, (known, stops) in values.items()}
    assert [place.name for place in rank(contenders, {}, Criteria()) if not place.objections] == ["b"]


shares = st.integers(0, 20).map(lambda count: count / 20)


@given(st.lists(st.tuples(shares, shares, st.booleans()), min_size=1, max_size=6), shares)
def test_whatever_is_called_best_passes_the_gate_chats_and_has_half_of_the_gain(figures, keep):
    contenders = {
        number: Contender({"questions": known, "instructions": follows}, ["it is broken"] * is_gated)
        for number, (known, follows, is_gated) in enumerate(figures)
    }
    first = rank(contenders, {"questions": 0, "instructions": 1}, Criteria(keep=keep))[0]
    most, floor = max(known for known, _, _ in figures), min(keep, 0.5)
    none_chats = all(follows < floor for _, follows, _ in figures)
    good = {
        number
        for number, (known, follows, is_gated) in enumerate(figures)
        if known >= most / 2 and (follows >= floor or none_chats) and not is_gated
    }
    assert figures[first.name][0] >= most / 2
    assert (first.name in good) == bool(good) == (not first.objections)
