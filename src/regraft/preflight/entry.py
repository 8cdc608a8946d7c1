"""Preflight, for a caller that must not import torch until it runs."""

from regraft.preflight.report import Report
from regraft.preflight.request import PreflightRequest


def preflight_checks(request: PreflightRequest) -> Report:
    from regraft.preflight.checks import run_preflight

    return run_preflight(request)
