import json

import pytest


@pytest.fixture
def preflight(cli):
    def run(path, *flags, status=0):
        report = json.JSONDecoder().raw_decode(cli("preflight", path, "--json", *flags, status=status))[0]
        assert report["ok"] == (status == 0)
        for level in ("ok", "warning", "error"):
            found = [each for each in report["findings"] if each["level"] == level]
            report[level] = "\n".join(f"{each['check']}: {each['message']} {each['fix']}" for each in found)
        return report

    return run
