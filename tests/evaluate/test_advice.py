import pytest

from regraft.run.scores import WITH_RETRIEVAL, Scores
from regraft.stages.evaluate import intervals
from regraft.stages.evaluate.advice import advice
from regraft.stages.evaluate.settings import Gate
from regraft.stages.evaluate.verdicts import gate_failures


def scores(metric, right, tests="these", **more):
    counts = {metric: right} | more | ({"declined": 0, "made_up": 60} if metric == "knowledge" else {})
    metrics = {name: intervals.share([place < count for place in range(60)]) for name, count in counts.items()}
    return Scores(metrics=metrics, measured_with=tests)


@pytest.mark.parametrize(
    ("metric", "ours", "instruct", "searching", "verdict"),
    [
        ("knowledge", 20, 1, 38, "Serve the instruct model"),
        ("knowledge", 50, 1, 50, "Serve the instruct model"),
        ("knowledge", 55, 1, 38, "Serve tuned"),
        ("knowledge", 20, 1, 10, "Do not rely on tuned"),
        ("questions", 20, 1, None, "Do not rely on tuned"),
        ("questions", 40, 40, None, "Do not serve tuned"),
        ("questions", 40, 1, None, "Serve tuned"),
    ],
)
def test_the_verdict_goes_by_the_answers(metric, ours, instruct, searching, verdict):
    references = {"instruct": scores(metric, instruct)}
    references |= {WITH_RETRIEVAL: scores(metric, searching)} if searching else {}
    opening, *figures = advice("tuned", scores(metric, ours), references)
    assert opening.startswith(verdict)
    assert len(figures) == 1 + len(references)
    assert f"{ours / 60:.0%}" in figures[0]


def test_scores_on_other_tests_are_not_compared_and_a_run_with_no_questions_gets_no_advice():
    assert len(advice("tuned", scores("knowledge", 40), {WITH_RETRIEVAL: scores("knowledge", 50, "others")})) == 2
    assert advice("tuned", scores("stops", 40), {}) == []


@pytest.mark.parametrize(
    ("open_book", "verdict"), [(50, "Serve tuned with a search"), (30, "Serve the instruct model")]
)
def test_a_model_that_knows_little_is_served_if_it_reads_passages_better(open_book, verdict):
    ours = scores("knowledge", 20, open_book=open_book, open_book_declined=3, open_book_made_up=6)
    opening, _, searching, _ = advice("tuned", ours, {WITH_RETRIEVAL: scores("knowledge", 38)})
    assert opening.startswith(verdict)
    assert all(f"{count / 60:.0%}" in searching for count in (open_book, 57 - open_book, 3, 6))


@pytest.mark.parametrize(
    ("from_memory", "open_book", "fails"), [(20, 20, True), (20, 35, False), (0, 38, False), (40, 20, False)]
)
def test_the_default_gate_fails_a_model_that_is_of_no_use_with_passages_or_without(from_memory, open_book, fails):
    ours, instruct = scores("knowledge", from_memory, open_book=open_book), scores("knowledge", 1, open_book=38)
    assert bool(gate_failures(None, ours.metrics, instruct.metrics)) == fails
    assert not gate_failures(Gate(), ours.metrics, instruct.metrics)
