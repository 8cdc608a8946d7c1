"""Does configs/documents.yaml teach a model real text? `make bench-knowledge SET=FILE`.

FILE is a JSON list of paragraphs, each with a `context` and its `questions`, which have a `question` and `answers`.
The recipe's settings were chosen on the first half of such a file, so the documents come from the second half. No run
is given the questions. A rerun does only what is left.
"""

import argparse
import json
import random
import resource
import subprocess
import time
from contextlib import closing
from pathlib import Path
from statistics import fmean

from benchmarks.declining import FAR, questions_about
from benchmarks.manual import MANUALS
from benchmarks.quality import INSTRUCT
from benchmarks.timing import REGRAFT, report_targets
from regraft.cli.common.libraries import library_of_run
from regraft.core import hub
from regraft.data.questions import NOT_COVERED, Question
from regraft.inference.chat import greedy_replies
from regraft.run.scores import WITH_RETRIEVAL
from regraft.stages.evaluate.exam import set_exam
from regraft.stages.evaluate.knowledge import OPEN_BOOKS, Quiz
from regraft.stages.evaluate.prompts import PROMPTS

RECIPE = Path(__file__).parents[1] / "configs/documents.yaml"
MEMORY, PASSAGES, LOST, DECLINED, FOLLOWED = ROWS = (
    "right, from memory",
    "right, with passages",
    "covered questions declined, with passages",
    "uncovered questions declined, with passages",
    "instructions followed",
)
BATCH, REPLY_TOKENS, RESAMPLES = 64, 64, 2000
MINUTES_A_PARAGRAPH = 45 / 12


def write_paragraphs(file, documents, count):
    """Writes evenly spaced paragraphs with at least `count` usable questions, and returns those and uncovered ones.

    The paragraphs with the most usable questions are taken, so that the run is short.
    """
    paragraphs = json.loads(file.read_bytes())
    start = len(paragraphs) // 2
    usable = {place: questions_about(paragraphs[place]) for place in range(start, len(paragraphs))}
    for each in range(max(map(len, usable.values())), 0, -1):
        if len(places := [place for place in usable if len(usable[place]) >= each]) >= (needed := -(-count // each)):
            break
    else:
        raise SystemExit(f"{file}: its second half has too few usable questions. Lower --questions.")
    chosen = [places[number * len(places) // needed] for number in range(needed)]
    rows = (json.dumps({"text": paragraphs[place]["context"]}) + "\n" for place in chosen)
    if not (path := documents / "paragraphs.jsonl").exists():
        path.write_text("".join(rows))
    covered = [
        Question(row["question"], row["answers"])
        for place in chosen
        for row in paragraphs[place]["questions"]
        if row["question"] in usable[place]
    ]
    far = [text for paragraph in paragraphs[: max(chosen[0] - FAR, 0)] for text in questions_about(paragraph)]
    return covered + [Question(text, [NOT_COVERED]) for text in random.Random(0).sample(far, min(count, len(far)))]


def run_recipe(documents, root, settings):
    """Returns the minutes that the first run took."""
    if not (stored := root.with_suffix(".minutes")).exists():
        flags = [f"--set={setting}" for setting in (f"data.train={documents}", f"output_dir={root}", *settings)]
        started = time.monotonic()
        subprocess.run([REGRAFT, "run", RECIPE, *flags], check=True)
        stored.write_text(str((time.monotonic() - started) / 60))
        print(f"The run took {sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) / 60:.0f} CPU-minutes.")
    return float(stored.read_text())


def outcomes(folder, exam, log):
    """Returns, for each row of the table, whether each prompt counts for the model. Its replies go to `log`."""
    from regraft.inference.local import LocalChatModel
    from regraft.inference.models import Loader

    model = LocalChatModel(folder.name, Loader("cpu").from_folder(folder), BATCH)

    def replies(prompts):
        return [reply.text for reply in greedy_replies(model, prompts, REPLY_TOKENS)]

    closed, searching = Quiz(exam, exam.items), Quiz(exam, exam.items, exam.uncovered, OPEN_BOOKS[WITH_RETRIEVAL])
    (known, _), (read, uncovered) = (quiz.answers(replies(quiz.prompts)) for quiz in (closed, searching))
    log.write_text("".join(answer.model_dump_json(exclude={"passage"}) + "\n" for answer in known + read + uncovered))
    followed = zip(PROMPTS, replies([prompt.text for prompt in PROMPTS]), strict=True)
    return {
        MEMORY: [answer.passed for answer in known],
        PASSAGES: [answer.passed for answer in read],
        LOST: [answer.declined for answer in read],
        DECLINED: [answer.declined for answer in uncovered],
        FOLLOWED: [prompt.is_followed_by(reply) for prompt, reply in followed],
    }


def paired(ours, theirs):
    """Returns the difference in points, with a 95% interval from resampling the prompts that both were asked."""
    differences, chance = [100 * (a - b) for a, b in zip(ours, theirs, strict=True)], random.Random(0)
    means = sorted(fmean(chance.choices(differences, k=len(differences))) for _ in range(RESAMPLES))
    return f"{fmean(differences):+.0f} ({means[RESAMPLES // 40]:+.0f} to {means[-RESAMPLES // 40 - 1]:+.0f})"


def compare(root, questions):
    """Prints the table, and returns each row's share for the run's best model and for the instruct model."""
    with closing(library_of_run(root)) as library:  # With the threshold that `regraft chat ROOT` has.
        exam = set_exam(questions, library)
    print(f"{len(exam.items)} covered questions, and {len(exam.uncovered)} uncovered ones.", *exam.drops)
    ours = outcomes(root / "best", exam, root.with_name("replies-best.jsonl"))
    theirs = outcomes(hub.locate(INSTRUCT), exam, root.with_name("replies-instruct.jsonl"))
    print("| | ROOT/best | Instruct | difference in points |")
    for row in ROWS:
        shares = (f"{sum(each[row])} of {len(each[row])}, {fmean(each[row]):.0%}" for each in (ours, theirs))
        print(f"| {row} |", *(f"{share} |" for share in shares), f"{paired(ours[row], theirs[row])} |")
    return ({row: fmean(each[row]) for row in ROWS} for each in (ours, theirs))


def targets(ours, theirs, minutes, paragraphs):
    lead, kept = ours[PASSAGES] - theirs[PASSAGES], ours[FOLLOWED] / theirs[FOLLOWED]
    declining = f"{ours[DECLINED]:.0%} for {ours[LOST]:.0%}"
    declines_well = ours[DECLINED] >= 0.85 and ours[LOST] <= 0.05
    time_taken = f"{minutes:.0f} minutes for {paragraphs}"
    return [
        ("half of the answers are right from memory", f"{ours[MEMORY]:.0%}", ours[MEMORY] >= 0.5),
        ("with passages, it is 10 points above Instruct", f"{100 * lead:+.0f}", lead >= 0.1 - 1e-9),
        ("85% of uncovered questions are declined, for 5% of covered ones", declining, declines_well),
        ("it keeps 90% of Instruct's instructions", f"{kept:.0%}", kept >= 0.9 - 1e-9),
        ("12 paragraphs take at most 45 minutes", time_taken, minutes <= MINUTES_A_PARAGRAPH * max(paragraphs, 12)),
    ]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("text", metavar="SET", help=f"such a file, or one of the manuals: {', '.join(MANUALS)}")
    parser.add_argument("--work", type=Path, default=Path("runs/knowledge"), help="needs 4 GB")
    parser.add_argument("--questions", type=int, default=100, help="the fewest covered questions")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE", help="changes the recipe")
    given = parser.parse_args()
    (texts := given.work.resolve() / Path(given.text).stem / "documents").mkdir(parents=True, exist_ok=True)
    write = MANUALS.get(given.text) or (lambda folder: write_paragraphs(Path(given.text), folder, given.questions))
    asked = write(texts)
    taken = run_recipe(texts, texts.with_name("run"), given.set)
    print(f"The run took {taken:.1f} minutes.")
    best, instruct = compare(texts.with_name("run"), asked)
    if given.text not in MANUALS:
        report_targets(targets(best, instruct, taken, (texts / "paragraphs.jsonl").read_text().count("\n")))
