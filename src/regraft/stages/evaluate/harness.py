"""Runs the tasks of lm-evaluation-harness, whose results become metrics named `TASK/METRIC`."""

import sys
from contextlib import redirect_stdout

from lm_eval import simple_evaluate
from lm_eval.models.huggingface import HFLM
from lm_eval.tasks import TaskManager

from regraft.core.errors import InputError
from regraft.inference.models import Candidate
from regraft.run.scores import Measure
from regraft.stages.evaluate.intervals import Z
from regraft.stages.evaluate.settings import EvaluateSettings
from regraft.stages.evaluate.suite import QUICK_EXAMPLES


def run_tasks(candidate: Candidate, settings: EvaluateSettings) -> dict[str, Measure]:
    """Returns the model's scores on `evaluate.tasks`."""
    seeds = ("random_seed", "numpy_random_seed", "torch_random_seed", "fewshot_random_seed")
    as_chat = settings.tasks_chat_template and bool(candidate.chat_tokenizer.chat_template)
    tokenizer = candidate.chat_tokenizer if as_chat else candidate.tokenizer
    try:
        with redirect_stdout(sys.stderr):
            results = simple_evaluate(
                HFLM(candidate.model, tokenizer=tokenizer, batch_size=min(settings.batch_size, 8)),
                tasks=list(settings.tasks),
                task_manager=TaskManager(include_path=settings.tasks_path),
                limit=QUICK_EXAMPLES if settings.quick else None,
                log_samples=False,
                apply_chat_template=as_chat,
                fewshot_as_multiturn=as_chat,
                **dict.fromkeys(seeds, settings.seed),
            )["results"]
    # The harness raises many kinds of error, as for a wrong name or an unreachable data set.
    except Exception as error:
        raise InputError(
            f"evaluate.tasks: lm-evaluation-harness failed ({error!r}). Check the tasks' names and the network."
        ) from None
    metrics = {}
    for task, values in results.items():
        for key, value in values.items():
            metric, comma, answer_filter = key.partition(",")
            if comma and not metric.endswith("_stderr") and isinstance(value, int | float):
                standard_error = values.get(f"{metric}_stderr,{answer_filter}")
                spread = Z * standard_error if isinstance(standard_error, float) and standard_error > 0 else 0
                name = "/".join([task, metric] if answer_filter == "none" else [task, answer_filter, metric])
                metrics[name] = Measure(value=value, low=value - spread, high=value + spread)
    return metrics
