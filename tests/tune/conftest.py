import pytest

from tests.support.models import add_checkpoint
from tests.support.talking import make_talking_family


@pytest.fixture
def family(tmp_path):
    return make_talking_family(tmp_path)


@pytest.fixture
def root(family, tmp_path):
    for step in (9, 10):
        add_checkpoint(tmp_path / "run", family, step)
    return tmp_path / "run"


@pytest.fixture
def tests(family, tmp_path):
    """The `evaluate` section."""
    return {
        "quick": True,
        "device": "cpu",
        "domain": str(tmp_path / "domain.txt"),
        "max_new_tokens": 4,
        "max_tokens": 128,
    }
