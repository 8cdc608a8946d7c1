"""The function that a flow calls in a child to write the texts. Importing this module imports nothing heavy."""

from regraft.stages.synthesize.output import Report
from regraft.stages.synthesize.plan import Synthesis


def write_texts(plan: Synthesis) -> Report:
    from regraft.stages.synthesize.run import synthesize

    return synthesize(plan)
