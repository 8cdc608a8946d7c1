"""The function that a flow calls in a child process to write the texts. This module is quick to import."""

from regraft.stages.synthesize.output import Report
from regraft.stages.synthesize.plan import Synthesis


def write_texts(plan: Synthesis) -> Report:
    from regraft.stages.synthesize.run import synthesize

    return synthesize(plan)
