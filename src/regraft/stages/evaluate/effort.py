"""Counts the work of scoring, for the prediction of a run's time."""

import math

from regraft.run.effort import Effort, JobSize, ModelWork
from regraft.stages.evaluate.exam import MOST_UNCOVERED
from regraft.stages.evaluate.prompts import PROMPTS
from regraft.stages.evaluate.suite import QUICK_EXAMPLES, EvalSuite

_PROMPT_TOKENS, _PASSAGE_TOKENS = 25, 100  # Without the system prompt, which a batch reads only once.
_PASSAGES_SHOWN = 1.3  # For most questions, the search finds one passage that is far better than the rest.
_GENERAL_TOKENS = 2000  # About the size of the built-in general text.
_LONGEST_USUAL_REPLY = 200
_SHARE_WRITTEN = 0.7  # The mean reply's share of `max_new_tokens`.
_TOKENS_A_QUESTION = 45  # A generator writes about one usable question for this many tokens of the documents.


def effort_of_scoring(suite: EvalSuite, size: JobSize) -> Effort:
    """Returns the work of scoring each graft, the base and the instruct model, on a machine that has scored none."""
    work = [scoring(suite, size, size.grafts + 2)]
    if suite.settings.knowledge:  # All but the base are also asked with passages, and Instruct in two ways.
        passages = _PASSAGE_TOKENS * _PASSAGES_SHOWN
        work.append(_replying(suite, size.grafts + 2, _quiz_length(suite, size), _PROMPT_TOKENS + passages))
    return Effort(work, processes=size.grafts)


def scoring(suite: EvalSuite, size: JobSize, models: float, share: float = 1.0) -> ModelWork:
    """Returns the work of scoring that many models, each on `share` of the tests."""
    settings = suite.settings
    prompts = _limited(suite, len(PROMPTS)) + _quiz_length(suite, size)
    prompts += 0 if settings.knowledge else _limited(suite, len(suite.questions()))
    work = _replying(suite, models, prompts * share, _PROMPT_TOKENS)
    general = settings.max_tokens if settings.general else min(settings.max_tokens, _GENERAL_TOKENS)
    texts = general + (settings.max_tokens if "domain_loss" in suite.texts else 0)
    return work._replace(read=work.read + models * share * texts)


def _replying(suite: EvalSuite, models: float, prompts: float, prompt_tokens: float) -> ModelWork:
    settings = suite.settings
    reply = min(_SHARE_WRITTEN * settings.max_new_tokens, _LONGEST_USUAL_REPLY)
    steps = math.ceil(prompts / settings.batch_size) * min(settings.max_new_tokens, 3 * reply)
    return ModelWork(
        settings.device, models, models * prompts * prompt_tokens, models * prompts * reply, models * steps, None, True
    )


def _quiz_length(suite: EvalSuite, size: JobSize) -> int:
    """Returns about how many questions `knowledge` and `made_up` ask together."""
    if (knowledge := suite.settings.knowledge) is None:
        return 0
    questions = len(suite.questions()) or min(knowledge.written, size.source_tokens // _TOKENS_A_QUESTION)
    return _limited(suite, questions) + _limited(suite, min(questions, MOST_UNCOVERED))


def _limited(suite: EvalSuite, count: int) -> int:
    return min(count, QUICK_EXAMPLES) if suite.settings.quick else count
