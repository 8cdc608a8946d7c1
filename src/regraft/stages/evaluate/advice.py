"""Says in plain words how well a run's best model answers questions about the documents, and what to serve."""

from collections.abc import Mapping

from regraft.run.scores import WITH_RETRIEVAL, Measure, Scores
from regraft.stages.evaluate.metrics import WITH_PASSAGES
from regraft.stages.evaluate.verdicts import ENOUGH_RIGHT, from_memory_metric

Metrics = Mapping[str, Measure]


def advice(name: str, scores: Scores, references: Mapping[str, Scores]) -> list[str]:
    """Returns the sentences that the report opens with, the verdict first. There are none if no question was asked."""
    ours = scores.metrics
    metric = from_memory_metric(ours)
    if metric is None:
        return []
    alike = {
        role: reference.metrics
        for role, reference in references.items()
        if reference.measured_with == scores.measured_with and metric in reference.metrics
    }
    searching = {plain: ours[open_book] for plain, open_book in WITH_PASSAGES.items() if open_book in ours}
    ways = {
        f"{name}, from memory,": ours,
        f"{name}, with the passages that a search finds,": searching,
        "The instruct model, from memory,": alike.get("instruct", {}),
        "The instruct model, with those passages,": alike.get(WITH_RETRIEVAL, {}),
    }
    figures = [_figures(subject, metrics, metric) for subject, metrics in ways.items() if metrics]
    return [_verdict(name, ours, alike, metric), *figures]


def _verdict(name: str, ours: Metrics, references: Mapping[str, Metrics], metric: str) -> str:
    from_memory, with_passages = ours[metric], ours.get("open_book")
    right = with_passages if with_passages and with_passages.value >= from_memory.value else from_memory
    if (searching := references.get(WITH_RETRIEVAL)) and searching[metric].value >= right.value:
        lead = "more" if searching[metric].value > right.value else "as many"
        return (
            f"Serve the instruct model with a search, and not {name}: it answers {lead} questions, with no training. "
            "Try it with `regraft chat INSTRUCT --documents ROOT`."
        )
    if (instruct := references.get("instruct")) and instruct[metric].value >= right.value:
        return f"Do not serve {name} for its answers: it gets no more right than the instruct model."
    if right.value < ENOUGH_RIGHT:
        return f"Do not rely on {name}: it gets fewer than half of the questions right."
    verdict = (
        f"Serve {name} with a search, as `regraft chat ROOT` does." if right is with_passages else f"Serve {name}."
    )
    if searching and searching[metric].value >= right.low:
        verdict += (
            f" With so few questions, the lead of its {right.value:.0%} over the {searching[metric].value:.0%} of the "
            "instruct model with a search may be chance."
        )
    if "made_up" in ours and ours["made_up"].value:
        verdict += " Without a search, it makes up answers to what the documents do not cover."
    return verdict


def _figures(subject: str, metrics: Metrics, metric: str) -> str:
    right = metrics[metric]
    text = f"{subject} answers {right.value:.0%} of the questions rightly (likely {right.low:.0%} to {right.high:.0%})"
    if declined := metrics.get("declined"):  # Release 0.1 did not measure this, and meant something else by `made_up`.
        text += f", answers {abs(1 - right.value - declined.value):.0%} wrongly, and declines {declined.value:.0%}"
        if made_up := metrics.get("made_up"):
            text += f". Of the questions that the documents do not cover, it makes up an answer to {made_up.value:.0%}"
    return f"{text}."
