"""Counts the work of writing texts, questions and replay, for the prediction of a run's time and cost."""

import math
from typing import NamedTuple

from regraft.run.effort import Effort, EndpointWork, JobSize, ModelWork
from regraft.stages.synthesize.plan import LONGEST_REPLAY, Synthesis
from regraft.stages.synthesize.prompts import QUESTION_TOKENS, Prompt

_CHARACTERS_A_TOKEN = 4
_SENTENCE_TOKENS, _TEMPLATE_TOKENS = 30, 5  # A sentence with its title, and the chat template's tokens for one turn.
# The share of what a generator writes that is kept. A server usually runs a stronger model.
_KEPT_LOCALLY, _KEPT_FROM_A_SERVER = 0.6, 0.85
_ATTEMPTS_A_QUESTION = 2
_FULLNESS = 0.6  # The batch empties at the end of each round, so on average it is only this full.
_READ_SHARE = 0.25  # Replies to one prompt share the work of reading it, so a local model reads only this share.


class _Asked(NamedTuple):
    requests: float
    own: float  # The tokens of the requests' last turns.
    examples: float  # The tokens of their earlier turns, which a local model reads only once for a batch.
    written: float


def effort_of_writing(plan: Synthesis, size: JobSize) -> Effort:
    if not size.source_tokens:
        return Effort(is_known=False)
    settings, local, served = plan.settings, list[ModelWork](), None
    if plan.reads_documents:
        asked = _asked(plan, size)
        if endpoint := settings.endpoint:
            sent, written = round(asked.own + asked.examples), round(asked.written)
            prices = (endpoint.input_price, endpoint.output_price)
            cost = ((prices[0] or 0) * sent + (prices[1] or 0) * written) / 1e6 if prices != (None, None) else None
            served = EndpointWork(round(asked.requests), sent, written, endpoint.concurrency, cost)
        else:
            steps = asked.written / (settings.batch_size * _FULLNESS)
            read = _READ_SHARE * asked.own + asked.examples / settings.batch_size
            local.append(ModelWork(settings.device, 1, read, asked.written, steps, plan.generator_name, True))
    if plan.samples_replay:
        tokens, length = min(size.replay_tokens, plan.most_replay), min(plan.data.max_length, LONGEST_REPLAY)
        steps = math.ceil(tokens / length / settings.batch_size) * length
        local.append(ModelWork(settings.device, 1, 0, tokens, steps, None, True))
    return Effort(local, served, processes=1)


def _asked(plan: Synthesis, size: JobSize) -> _Asked:
    """Returns what the generator is asked in all. Each prompt writes an equal part of the budget."""
    settings, tokens = plan.settings, size.source_tokens
    passage = min(tokens / max(size.documents, 1), 0.75 * settings.passage_characters / _CHARACTERS_A_TOKEN)
    written = settings.times_of(tokens) * tokens / (_KEPT_FROM_A_SERVER if settings.endpoint else _KEPT_LOCALLY)
    prompts = settings.prompts_in_force
    share = (1 - settings.fragment_share) / len(prompts)
    parts = [_of_prompt(prompt, share * written, passage) for prompt in prompts]
    examined = min(tokens, 3 * plan.questions * _SENTENCE_TOKENS)
    parts.append(_of_prompt(settings.question_prompt, _ATTEMPTS_A_QUESTION * examined, passage))
    return _Asked(*map(sum, zip(*parts, strict=True)))


def _of_prompt(prompt: Prompt, written: float, passage: float) -> _Asked:
    about = min(_SENTENCE_TOKENS, passage) if prompt.is_of_a_sentence else passage
    *examples, own = (len(turn) / _CHARACTERS_A_TOKEN + _TEMPLATE_TOKENS for turn in prompt.turns("", "", ""))
    requests = written / (about + QUESTION_TOKENS if prompt.quotes_answer else about)
    written = requests * QUESTION_TOKENS if prompt.quotes_answer else written
    return _Asked(requests, requests * (own + _TEMPLATE_TOKENS + about), requests * sum(examples), written)
