"""Draws the report's plots as data URLs, so that the page and Prefect's UI show the same pictures."""

import base64
import io
from collections.abc import Callable, Sequence

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from regraft.run.ranking import higher_is_better
from regraft.run.tuning import Metrics
from regraft.stages.evaluate.overview import Overview

_STYLE = {"text.parse_math": False, "axes.spines.top": False, "axes.spines.right": False, "font.size": 9}
_MOST_LABELS = 12
_BLUE, _ORANGE, _RED, _GREY = "#2166ac", "#e08214", "#b2182b", "#555555"


def plots(overview: Overview) -> dict[str, str]:
    """Returns each plot by its title. A plot that has no data is left out."""
    drawings: dict[str, Callable[[Axes, Overview], None]] = {
        "Training loss": _training_loss,
        "Domain loss against instructions followed": _trade_off,
        "Every trial of the search, on the selection half": _trials,
        "The search for a scale": _scale_curve,
        "How far each layer moved": _movement,
    }
    urls = {}
    with matplotlib.rc_context(_STYLE):  # type: ignore[arg-type]
        for title, draw in drawings.items():
            figure = Figure(figsize=(5.6, 3.4), dpi=130, layout="constrained")
            axes, picture = figure.subplots(), io.BytesIO()
            draw(axes, overview)
            if axes.has_data():
                figure.savefig(picture, format="png")
                urls[title] = "data:image/png;base64," + base64.b64encode(picture.getvalue()).decode()
    return urls


def _training_loss(axes: Axes, overview: Overview) -> None:
    if loss := overview.training_loss:
        axes.plot(list(loss), list(loss.values()), color=_BLUE, marker="." if len(loss) < 50 else "")
        axes.set(xlabel="step", ylabel="loss")
        axes.locator_params("x", integer=True)


def _trade_off(axes: Axes, overview: Overview) -> None:
    all_scores = overview.references | overview.all_scores
    loss = "domain_loss" if any("domain_loss" in scores.metrics for scores in all_scores.values()) else "general_loss"
    for name, scores in all_scores.items():
        if (x := scores.metrics.get(loss)) and (y := scores.metrics.get("instructions")):
            is_reference = name in overview.references
            colour = (
                _GREY if is_reference else _RED if scores.gate_failures else _ORANGE if name == overview.best else _BLUE
            )
            spread = [[max(y.value - y.low, 0)], [max(y.high - y.value, 0)]]
            axes.errorbar(x.value, y.value, yerr=spread, fmt="s" if is_reference else "o", color=colour, elinewidth=0.6)
            if len(all_scores) <= _MOST_LABELS or is_reference or name == overview.best:
                label = name.removeprefix("checkpoint-")[:30] + (" (best)" if name == overview.best else "")
                axes.annotate(
                    label,
                    (x.value, y.value),
                    xytext=(5, -12 if name == overview.best else 4),
                    textcoords="offset points",
                    color=colour,
                )
    axes.set(xlabel=f"{loss} (lower is better)", ylabel="instructions followed")
    axes.margins(x=0.15)


def _trials(axes: Axes, overview: Overview) -> None:
    tuning = overview.tuning
    if not (tuning and "instructions" in tuning.instruct):
        return
    learned = next(
        (name for name in (tuning.metric, "domain_loss") if name != "instructions" and name in tuning.instruct),
        "general_loss",
    )

    def point(metrics: Metrics) -> tuple[float, float]:
        return metrics[learned].value, metrics["instructions"].value

    trials = {number: trial for number, trial in enumerate(tuning.trials, 1) if not trial.is_dropped}
    points, instruct = [point(trial.metrics) for trial in trials.values()], point(tuning.instruct)
    winner = point(trials[tuning.winner + 1].metrics), str(tuning.winner + 1)
    axes.plot(*zip(*front(points, higher_is_better(learned)), strict=True), color=_GREY, linewidth=1, label="the front")
    keep = tuning.criteria.keep
    axes.axhline(keep * instruct[1], color=_GREY, linestyle=":", label=f"{keep:.0%} of instruct's")
    qualifies = [trial.kept >= keep and not trial.gate_failures for trial in trials.values()]
    for label, colour, wanted in (("keeps enough", _BLUE, True), ("does not", _RED, False)):
        if chosen := [spot for spot, found in zip(points, qualifies, strict=True) if found == wanted]:
            axes.plot(*zip(*chosen, strict=True), "o", markersize=4, color=colour, label=label, zorder=3)
    axes.scatter(*winner[0], s=220, marker="*", color=_ORANGE, label="the winner", zorder=2)
    axes.scatter(*instruct, marker="s", color=_GREY)
    labelled: list[tuple[float, float]] = []
    width, height = (max(values) - min(values) for values in zip(instruct, *points, strict=True))
    numbered = list(zip(points, map(str, trials), strict=True))
    for (x, y), label in [(instruct, "instruct"), (points[0], "1, plain"), winner, *numbered]:
        if all(abs(x - near) > width / 20 or abs(y - above) > height / 20 for near, above in labelled):
            axes.annotate(label, (x, y), xytext=(4, 4), textcoords="offset points", fontsize=7)
            labelled.append((x, y))
    better = "higher" if higher_is_better(learned) else "lower"
    axes.set(xlabel=f"{learned} ({better} is better)", ylabel="instructions followed")
    axes.margins(0.12)
    axes.legend(frameon=False, fontsize=7)


def front(points: Sequence[tuple[float, float]], wants_high_x: bool) -> list[tuple[float, float]]:
    """Returns the points that no other point beats on both axes, starting with the best x."""
    found: list[tuple[float, float]] = []
    for x, y in sorted(points, key=lambda spot: (-spot[0] if wants_high_x else spot[0], -spot[1])):
        if not found or y > found[-1][1]:
            found.append((x, y))
    return found


def _scale_curve(axes: Axes, overview: Overview) -> None:
    model = overview.shown_plain
    if not (model and model.manifest and (curve := model.manifest.report.scale_curve)):
        return
    scales, loss = [entry["scale"] for entry in curve], "domain_loss" if "domain_loss" in curve[0] else "general_loss"
    axes.plot(scales, [entry[loss] for entry in curve], "o-", color=_BLUE)
    axes.axvline(model.manifest.options.scale, color=_GREY, linestyle=":")
    axes.set(xlabel="scale (dotted: chosen)", title=model.name[:60])
    axes.set_ylabel(loss, color=_BLUE)
    shares = axes.twinx()
    for name, style in (("instructions", "s-"), ("stops", "^--")):
        shares.plot(scales, [entry.get(name, 0) for entry in curve], style, color=_ORANGE, label=name)
    shares.set_ylabel("share of replies", color=_ORANGE)
    shares.legend(frameon=False)


def _movement(axes: Axes, overview: Overview) -> None:
    model = overview.shown_plain
    if not (model and model.scores and model.scores.movement):
        return
    for cause, layers in model.scores.movement.items():
        percentages = [100 * share for share in layers.values()]
        axes.plot(
            list(map(int, layers)), percentages, ".-", label=cause, color=_BLUE if cause == "training" else _ORANGE
        )
    axes.set(xlabel="layer", ylabel="% of the layer's norm", title=model.name[:60], ylim=(0, None))
    axes.legend(frameon=False)
