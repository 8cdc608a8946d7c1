import pytest

from tests.support.models import weights


@pytest.fixture
def ungraft(cli, tmp_path):
    """Runs the command, and returns the weights that it wrote."""

    def run(checkpoint, *flags):
        cli("ungraft", checkpoint, "--out", tmp_path / "back", *flags)
        return weights(tmp_path / "back")

    return run
