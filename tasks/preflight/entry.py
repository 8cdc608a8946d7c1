"""Preflight, for a caller that must not import torch until it runs."""

from regraft.tasks.preflight.report import Report
from regraft.tasks.preflight.request import PreflightRequest


def preflight_checks(request: PreflightRequest) -> Report:
    from regraft.tasks.preflight.checks import run_preflight

    return run_preflight(request)
