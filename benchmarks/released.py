"""Release 0.1, from this repository's history, to compare with. It runs on today's libraries."""

import subprocess
import sys
from pathlib import Path

REPOSITORY = Path(__file__).parents[1]
RELEASED = "c06c23439677835168e324f141d2979197d917a4"
MODULE = [sys.executable, "-m", "regraft"]  # The program `regraft` calls a function that the release names otherwise.


def released_source(folder):
    """Unpacks the release into the folder, and returns the part that belongs on PYTHONPATH."""
    folder.mkdir(parents=True, exist_ok=True)
    archive = subprocess.check_output(["git", "archive", RELEASED], cwd=REPOSITORY)
    subprocess.run(["tar", "-xC", folder], input=archive, check=True)
    return folder / "src"


def as_released(folder):
    """Returns the words that, put before a command, make it run the release's code."""
    if not (folder / "src").is_dir():
        source = released_source(folder)
        packages = [source, source / "regraft/flows", source / "regraft/tasks"]
        subprocess.run([sys.executable, "-m", "compileall", "-q", *packages], check=True)
    return ["env", f"PYTHONPATH={folder / 'src'}"]
