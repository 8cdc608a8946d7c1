"""Says in plain words how well a run's best model answers questions about the documents, and what to serve."""

from collections.abc import Mapping

from regraft.run.scores import WITH_RETRIEVAL, Measure, Scores

Metrics = Mapping[str, Measure]


def advice(name: str, scores: Scores, references: Mapping[str, Scores]) -> list[str]:
    """Returns the sentences that the report opens with, the verdict first. There are none if no question was asked."""
    metric = next((metric for metric in ("knowledge", "questions") if metric in scores.metrics), None)
    if metric is None:
        return []
    alike = {
        role: reference.metrics
        for role, reference in references.items()
        if reference.measured_with == scores.measured_with and metric in reference.metrics
    }
    subjects = {
        "instruct": "The instruct model, from memory,",
        WITH_RETRIEVAL: "The instruct model, shown what a search finds,",
    }
    figures = [_figures(subject, alike[role], metric) for role, subject in subjects.items() if role in alike]
    return [
        _verdict(name, scores.metrics, alike, metric),
        _figures(f"From memory, {name}", scores.metrics, metric),
        *figures,
    ]


def _verdict(name: str, ours: Metrics, references: Mapping[str, Metrics], metric: str) -> str:
    right = ours[metric]
    if (searching := references.get(WITH_RETRIEVAL)) and searching[metric].value >= right.value:
        lead = "more" if searching[metric].value > right.value else "as many"
        return (
            f"Serve the instruct model with a search, and not {name}: it answers {lead} questions, with no training. "
            "Try it with `regraft chat INSTRUCT --documents ROOT`."
        )
    if (instruct := references.get("instruct")) and instruct[metric].value >= right.value:
        return f"Do not serve {name} for its answers: it gets no more right than the instruct model."
    if right.value < 0.5:
        return f"Do not rely on {name}: it gets fewer than half of the questions right."
    verdict = f"Serve {name}."
    if searching and searching[metric].value >= right.low:
        verdict += " With so few questions, its lead over the instruct model with a search may be chance."
    if "made_up" in ours and ours["made_up"].value:
        verdict += " By itself it makes answers up, so put it behind a search, as `regraft chat ROOT` does."
    return verdict


def _figures(subject: str, metrics: Metrics, metric: str) -> str:
    right = metrics[metric]
    text = f"{subject} answers {right.value:.0%} of the questions rightly (likely {right.low:.0%} to {right.high:.0%})"
    if declined := metrics.get("declined"):  # Release 0.1 did not measure this, and meant something else by `made_up`.
        text += f", answers {abs(1 - right.value - declined.value):.0%} wrongly, and declines {declined.value:.0%}"
        if made_up := metrics.get("made_up"):
            text += f". Of the questions that the documents do not cover, it makes up an answer to {made_up.value:.0%}"
    return f"{text}."
