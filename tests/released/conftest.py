import shutil
import subprocess

import pytest

from regraft.core.storage import locked


@pytest.fixture
def stored(request):
    """The test module's ARCHIVE, unpacked where it was written."""
    archive, here = request.module.ARCHIVE, request.module.HERE
    with locked(here.with_suffix(".lock"), here, wait=True):
        shutil.rmtree(here, ignore_errors=True)
        here.mkdir()
        subprocess.run(["tar", "--no-same-owner", "-xf", archive, "-C", here], check=True)
        yield here
        shutil.rmtree(here)


@pytest.fixture
def times():
    return lambda *folders: {
        path: path.stat().st_mtime_ns for folder in folders for path in folder.rglob("*") if path.is_file()
    }
