"""Synthesis as a stage. It has only checks here: the flow writes the texts before training, and not for each model."""

from collections.abc import Iterator

from regraft.core import hub
from regraft.core.findings import Finding
from regraft.graft.vocabulary import Tokenizer
from regraft.inference.starting import missing_program
from regraft.run.context import RunContext
from regraft.run.effort import Effort, JobSize
from regraft.run.stage import Outlook, Stage
from regraft.stages.synthesize.effort import effort_of_writing
from regraft.stages.synthesize.plan import Synthesis


class Synthesize(Stage):
    name = "synthesize"
    precedes_training = True

    def check(self, context: RunContext, outlook: Outlook) -> Iterator[Finding]:
        if (plan := context.settings(Synthesis)) is None:
            return
        if plan.reads_documents and not plan.settings.endpoint:
            folder = hub.locate(str(plan.generator_name), weights=False)
            if not Tokenizer(folder).template_text:
                message = f"{plan.generator_name} has no chat template."
                yield Finding("error", "synthesize", message, "name an instruct model as synthesize.model.")
                return
        if plan.settings.endpoint and (program := missing_program(plan.settings.endpoint)):
            message = f"synthesize.endpoint.start runs {program}, and there is no such program."
            yield Finding("error", "synthesize", message, "install it, or give its whole path.")
            return
        yield Finding("ok", "synthesize", f"{plan}.")

    def effort(self, context: RunContext, size: JobSize) -> Effort:
        plan = context.settings(Synthesis)
        return effort_of_writing(plan, size) if plan else Effort()

    def describe(self, context: RunContext) -> str | None:
        plan = context.settings(Synthesis)
        return f"synthesize: {plan}" if plan else None
