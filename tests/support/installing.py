"""Installs regraft as a user gets it: in a new environment, with no extras, far from the checkout."""

import os
import shutil
import subprocess
import sys

from tests.support.commands import REPOSITORY


def install(kind, folder):
    """Installs from a `wheel` or from a `git` URL, yields the folder of its programs, and then removes it."""
    source, environment = folder / "source", folder / "environment"
    shutil.copytree(
        REPOSITORY,
        source,
        symlinks=True,
        ignore=shutil.ignore_patterns(".venv*", "runs", ".git", ".*_cache", "__pycache__", "*.egg-info", "build"),
    )
    if kind == "wheel":
        subprocess.run([sys.executable, "-m", "build", "--no-isolation"], cwd=source, check=True)  # From the sdist.
        requirement = next(source.glob("dist/*.whl"))
    else:
        for words in (["init"], ["add", "."], ["-c", "user.name=test", "-c", "user.email=", "commit", "-m", "test"]):
            subprocess.run(["git", *words], cwd=source, check=True)
        requirement = f"git+{source.as_uri()}"
    no_compiler = os.environ | {"CC": "false", "CXX": "false"}
    subprocess.run(
        [sys.executable, REPOSITORY / "scripts/make_environment.py", environment, requirement],
        env=no_compiler,
        check=True,
    )
    shutil.rmtree(source)
    yield environment / "bin"
    shutil.rmtree(environment)
