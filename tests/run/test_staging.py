import subprocess
import sys

import pytest

from regraft.run.staging import remove_stale_staging_files

# It stops with its draft written, and not yet in place.
WRITER = """
import pathlib, sys
from regraft.core.storage import replace_file
pathlib.Path.replace = lambda *_: input("written\\n")
replace_file(pathlib.Path(sys.argv[1]), b"{}")
"""


@pytest.mark.parametrize("name", ["regraft-run.json", ".regraft/merge.json", ".regraft/marks-v1/a/mark"])
def test_a_draft_goes_once_its_writer_is_dead(tmp_path, name):
    (own := tmp_path / ".notes.1.draft").touch()
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", WRITER, tmp_path / name], **pipes) as writer:
        writer.stdout.readline()
        remove_stale_staging_files(tmp_path)
        assert len(list(tmp_path.rglob("*.draft"))) == 2
        writer.kill()
    remove_stale_staging_files(tmp_path)
    assert list(tmp_path.rglob("*.draft")) == [own]
