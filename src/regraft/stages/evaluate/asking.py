"""The metrics that need only a model's replies, wherever it runs."""

from collections.abc import Callable
from dataclasses import replace

from regraft.data.wording import says
from regraft.inference.endpoint import Reply
from regraft.run.scores import Measurements, Sample
from regraft.stages.evaluate import intervals
from regraft.stages.evaluate.knowledge import OPEN_BOOKS, Sitting
from regraft.stages.evaluate.prompts import KINDS, PROMPTS
from regraft.stages.evaluate.suite import QUICK_EXAMPLES, EvalSuite, Half, half_of

_SAMPLES_KEPT = 10

Ask = Callable[[list[str]], list[Reply]]


def mark_replies(ask: Ask, suite: EvalSuite, half: Half | None = None) -> Measurements:
    limit = QUICK_EXAMPLES if suite.settings.quick else None
    prompts, questions = half_of(PROMPTS, half, KINDS)[:limit], half_of(suite.questions(), half)[:limit]
    texts = [each.text for each in prompts] + [each.text for each in questions]
    sitting = _sitting(suite, half) if suite.settings.knowledge else None
    distinct = list(dict.fromkeys(texts + (sitting.prompts if sitting else [])))
    replies = dict(zip(distinct, ask(distinct), strict=True))
    said = {prompt: reply.text for prompt, reply in replies.items()}
    followed = [
        Sample(prompt=each.text, reply=said[each.text], passed=each.is_followed_by(said[each.text])) for each in prompts
    ]
    answered = [
        Sample(
            prompt=each.text, reply=said[each.text], passed=any(says(right, said[each.text]) for right in each.answers)
        )
        for each in questions
    ]
    outcomes = {"instructions": [each.passed for each in followed], "stops": [replies[each].is_whole for each in texts]}
    outcomes["questions"] = [each.passed for each in answered]
    scores = sitting.marks([said[text] for text in sitting.prompts]) if sitting else Measurements()
    scores.metrics = {name: intervals.share(each) for name, each in outcomes.items() if each} | scores.metrics
    scores.samples = answered[:_SAMPLES_KEPT] + followed[:_SAMPLES_KEPT]
    return scores


def mark_open_book(ask: Ask, suite: EvalSuite, reference: str) -> Measurements:
    sitting = replace(_sitting(suite, None), shown=OPEN_BOOKS[reference])
    return sitting.marks([each.text for each in ask(sitting.prompts)])


def _sitting(suite: EvalSuite, half: Half | None) -> Sitting:
    exam = suite.exam()
    return Sitting(exam, half_of(exam.items, half)[: QUICK_EXAMPLES if suite.settings.quick else None])
