"""What a flow calls in a child. The stage's own modules import too much for the flow's process."""

from regraft.synthesize.output import Report
from regraft.synthesize.plan import Synthesis


def write_texts(plan: Synthesis, restart: bool) -> Report:
    from regraft.synthesize.run import synthesize

    return synthesize(plan, restart=restart)
