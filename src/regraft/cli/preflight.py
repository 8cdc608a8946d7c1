"""`regraft preflight`: checks a run on this machine, and starts nothing."""

import json
import sys
from argparse import Namespace
from contextlib import redirect_stdout
from dataclasses import asdict

from regraft.cli.common.secrets import secrets_from_blocks
from regraft.cli.common.training import megatron_layers, run_config
from regraft.tasks.preflight.entry import preflight_checks


def preflight(arguments: Namespace) -> None:
    config = run_config(arguments, megatron_layers(arguments))
    # Libraries print as they load, and the JSON must stand alone.
    with redirect_stdout(sys.stderr), secrets_from_blocks(config.publish.secrets):
        report = preflight_checks(config.preflight_request(bool(arguments.restart)))
    if arguments.json:
        findings = [asdict(finding) for finding in report.findings]
        print(json.dumps({"ok": not report.errors, "findings": findings, "predicted": report.predicted}, indent=2))
    else:
        for finding in report.findings:
            print(f"{finding.level:8}{finding}")
    report.raise_if_failed(listing=False)
