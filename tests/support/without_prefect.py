"""The merge flow's own function, driver and stages, with no Prefect engine and no children. So nothing is retried."""

from contextlib import nullcontext
from inspect import getmodule

from regraft.flows.merge import merge
from regraft.tasks import policy, reporting, run


def _at_once(name, label, work, upstream, retries):
    try:
        return policy.Ended(None, work())
    except Exception as error:
        return policy.Ended(None, error=error)


def unplug(set_attribute=setattr):
    set_attribute(policy, "run_task", _at_once)
    set_attribute(run, "Pool", getmodule(run.Pool).InProcessPool)  # Release 0.1 has it in another module.
    set_attribute(run, "recorded_in_prefect", lambda root: nullcontext(lambda summary: None))
    set_attribute(reporting.Outbox, "later", lambda self, name, call: None)
    set_attribute(reporting.Outbox, "flush", lambda self: None)
    return merge.fn
