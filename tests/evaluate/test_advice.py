import pytest

from regraft.run.scores import WITH_RETRIEVAL, Scores
from regraft.stages.evaluate import intervals
from regraft.stages.evaluate.advice import advice


def scores(metric, right, tests="these"):
    counts = {metric: right} | ({"declined": 0, "made_up": 60} if metric == "knowledge" else {})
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
