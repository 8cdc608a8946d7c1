"""A layout and a trainer back end that regraft does not have. docs/architecture.md walks through them."""

import re
import sys
from dataclasses import replace
from pathlib import Path

from regraft.checkpoints.layouts.checkpoint import Checkpoint
from regraft.checkpoints.layouts.model_files import common_fingerprint
from regraft.checkpoints.weights.index import open_weights
from regraft.core.findings import Finding
from regraft.train.launch.backends.base import Backend
from regraft.train.launch.plan import LaunchPlan


class NestedCheckpoint(Checkpoint):
    """`round-N/policy/` holds the model, and `SAVED` is written last."""

    series = ("round-",)
    end_markers = ("SAVED",)

    @classmethod
    def detect(cls, folder):
        return (folder / "policy").is_dir()

    @classmethod
    def open(cls, folder, *, read_once=False):
        return open_weights(folder / "policy", read_once=read_once)

    @classmethod
    def fingerprint_of(cls, folder):
        return common_fingerprint(folder / "policy" if cls.detect(folder) else folder)

    @property
    def weight_files(self):
        return [name for name in self.own_files if name.endswith(".safetensors")]

    def _owns(self, name):
        return name in ("SAVED", "policy/model.safetensors")

    def _check_complete(self):
        return self._check_weights() if "SAVED" in self.contents else "it has no SAVED"

    def _check_resumable(self):
        return None


class RoundsBackend(Backend):
    launchers = ("rounds",)
    _PROGRAM = """
import pathlib, shutil, sys
for step in (1, 2):
    folder = pathlib.Path(f"round-{step}")
    shutil.copytree(sys.argv[1], folder / "policy")
    (folder / "SAVED").touch()
    print(f"round {step} of 2")
"""

    def plan(self, attempt, inherited):
        return LaunchPlan([sys.executable, "-c", self._PROGRAM, attempt.base], {}, {}, Path(self.job.root))

    def check_model(self):
        yield Finding("ok", "rounds", "two are planned.")

    def parser(self, started):
        return replace(super().parser(started), step_patterns=(re.compile(r"round (\d+) of (\d+)"),))

    def ends_at(self, checkpoint):
        return checkpoint.step == 2
