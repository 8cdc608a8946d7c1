"""Writes ROOT/report.html: one page, with no script and no link to anything else."""

from pathlib import Path

from jinja2 import Environment

from regraft.core.storage import replace_file
from regraft.stages.evaluate.overview import Overview

REPORT = "report.html"


def write_report(overview: Overview, pictures: dict[str, str]) -> Path:
    shown = overview.shown
    scored = overview.references | ({shown.name: shown.scores} if shown and shown.scores else {})
    scored |= (
        {f"as {kind}": scores for kind, scores in shown.variants.scores.items()} if shown and shown.variants else {}
    )
    if shown and shown.scores:  # Replies that were marked in another way are not shown side by side.
        scored = {name: scores for name, scores in scored.items() if scores.measured_with == shown.scores.measured_with}
    replies = {
        name: {sample.prompt: sample for sample in scores.samples} for name, scores in scored.items() if scores.samples
    }
    template = Environment(autoescape=True).from_string(Path(__file__).with_name(REPORT).read_text(encoding="utf-8"))
    prompts = dict.fromkeys(prompt for by_prompt in replies.values() for prompt in by_prompt)
    marked = {name: scores.answers for name, scores in scored.items() if name != "base"}
    marked |= {f"{shown.name}+retrieval": shown.scores.open_book_answers} if shown and shown.scores else {}
    answers = {name: {answer.prompt: answer for answer in given} for name, given in marked.items() if given}
    parts = {"pictures": pictures, "replies": replies, "prompts": prompts, "answers": answers}
    page = template.render(run=overview, table=overview.table(), examined=shown and shown.scores, **parts)
    replace_file(overview.root / REPORT, page.encode(errors="replace"))
    return overview.root / REPORT
