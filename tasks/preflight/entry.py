"""The function that a flow calls in a child to run preflight. Importing this module does not import torch."""

from regraft.tasks.preflight.report import Report
from regraft.tasks.preflight.request import PreflightRequest


def preflight_checks(request: PreflightRequest) -> Report:
    from regraft.tasks.preflight.checks import run_preflight

    return run_preflight(request)
