"""Does `regraft chat` decline the questions that the documents do not cover? It runs no model.

    python -m benchmarks.declining FILE

FILE is a JSON list of paragraphs, each with a `context` and its `questions`, which have a `question` and `answers`.
The threshold is chosen on the first half of the paragraphs, and tested on the second.
"""

import argparse
import json
import random
from contextlib import closing
from pathlib import Path
from statistics import fmean

from benchmarks.timing import report_targets
from regraft.data.library import DEFAULT_THRESHOLD, Library
from regraft.data.passages import Passage
from regraft.data.questions import Question
from regraft.data.wording import states
from regraft.stages.evaluate.intervals import share

SIZES = (3, 12, 50)  # How many neighbouring paragraphs make one set of documents.
FAR = 40  # Paragraphs that are nearer to each other than this may be from one article.
THRESHOLDS = (0.15, 0.2, 0.25, 0.3, 0.35)


def questions_about(paragraph):
    """Leaves out a question that holds its answer, or that has no short one."""
    return [
        row["question"]
        for row in paragraph["questions"]
        if not any(states(answer, row["question"]) for answer in row["answers"])
        and min(len(answer.split()) for answer in row["answers"]) <= 4
    ]


def trials(paragraphs, size):
    """Yields each set of documents as a library, with its own questions and as many about far-away paragraphs."""
    for start in range(0, len(paragraphs) - size + 1, size):
        places = range(start, start + size)
        covered = [(text, str(place)) for place in places for text in questions_about(paragraphs[place])]
        far = paragraphs[: max(start - FAR + 1, 0)] + paragraphs[start + size - 1 + FAR :]
        others = [text for paragraph in far for text in questions_about(paragraph)]
        uncovered = random.Random(start).sample(others, min(len(covered), len(others)))
        with closing(Library(Passage(str(place), "", paragraphs[place]["context"]) for place in places)) as library:
            yield library, covered, uncovered


def chosen_threshold(paragraphs):
    """Returns the highest threshold that declines at most 5% of the covered questions, at every size."""
    by_size = [
        [library.consult(text).coverage or 0 for library, covered, _ in trials(paragraphs, size) for text, _ in covered]
        for size in SIZES
    ]
    fitting = [
        threshold
        for threshold in THRESHOLDS
        if all(fmean(coverage < threshold for coverage in found) <= 0.05 for found in by_size)
    ]
    return max(fitting, default=THRESHOLDS[0])


def measure(paragraphs, size, *, calibrates=False, follows=False):
    """Returns which covered questions are declined, which are shown their paragraph, and which others are declined.

    With `calibrates`, every second covered question sets the threshold, and the rest are asked. With `follows`, each
    question comes after a covered one, as in a conversation.
    """
    lost, found, declined = [], [], []
    for library, covered, uncovered in trials(paragraphs, size):
        if calibrates:
            library.calibrate([Question(text, []) for text, _ in covered[::2]])
            covered = covered[1::2]
        subject = library.consult(covered[0][0]).subject if follows and covered else ()
        for text, source in covered:
            finding = library.consult(text, subject)
            lost.append(finding.is_declined)
            found.append(any(passage.source == source for passage in finding.passages))
        declined += [library.consult(text, subject).is_declined for text in uncovered]
    return lost, found, declined


def cell(outcomes):
    interval = share(outcomes)
    return f"{sum(outcomes)} of {len(outcomes)}, {interval.value:.1%} ({interval.low:.0%} to {interval.high:.0%})"


def main(paragraphs):
    choosing, testing = paragraphs[: len(paragraphs) // 2], paragraphs[len(paragraphs) // 2 :]
    print(f"The first half chooses a threshold of {chosen_threshold(choosing)}. The default is {DEFAULT_THRESHOLD}.")
    rows = {f"{size} paragraphs": measure(testing, size) for size in SIZES}
    rows[f"{SIZES[1]} paragraphs, after another question"] = measure(testing, SIZES[1], follows=True)
    rows[f"{SIZES[2]} paragraphs, threshold from their questions"] = measure(testing, SIZES[2], calibrates=True)
    print("| documents | covered, declined | covered, shown its paragraph | uncovered, declined |")
    targets = []
    for name, (lost, found, declined) in rows.items():
        print(f"| {name} | {cell(lost)} | {cell(found)} | {cell(declined)} |")
        figure = f"{fmean(declined):.1%} for {fmean(lost):.1%}"
        is_met = fmean(declined) >= 0.85 and fmean(lost) <= 0.05
        targets.append((f"{name}: 85% of uncovered questions declined, for 5% of covered ones", figure, is_met))
    return targets


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("file", type=Path, metavar="FILE")
    given = parser.parse_args()
    if len(content := json.loads(given.file.read_bytes())) < (fewest := 4 * SIZES[-1]):
        parser.error(f"{given.file}: has {len(content)} paragraphs. Give a file with at least {fewest}")
    report_targets(main(content))
