import pytest

from regraft import graft_checkpoint
from regraft.core.errors import InputError
from tests.support.models import snapshot


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def graft(family, out):
    """With the pair, unless a residual is named."""

    def run(**options):
        return graft_checkpoint(family.checkpoint, out, **({} if "residual" in options else family.pair) | options)

    return run


@pytest.fixture
def refused(graft, tmp_path):
    """Checks that a graft raises `kind`, with a message that matches `cause`, and changes no file."""

    def run(cause, kind=InputError, **options):
        before = snapshot(tmp_path), sorted(tmp_path.iterdir())
        with pytest.raises(kind, match=cause):
            graft(**options)
        assert (snapshot(tmp_path), sorted(tmp_path.iterdir())) == before

    return run
