"""Runs commands with no Prefect engine and no children, each in a fork of one warm process, so that thousands
are affordable. It also runs an earlier release."""

import json
import os
import subprocess
import sys
import tempfile
import traceback
from functools import cache
from pathlib import Path

REPOSITORY = Path(__file__).parents[2]
_NEVER_REACHED = 99
_HEAVY = (
    "low_rank",
    "torch_kernel",
    "conversion",
    "evaluating",
    "chatting",
    "exporting",
    "planning",
    "synthesizing",
    "data",
    "hub_store",
    "lora",
)


class Direct:
    """`source` is the `src` folder of another checkout to run. With `scores`, the warm process imports torch too."""

    def __init__(self, source=None, *, scores=False):
        self.can_restore = source is None or (source / "regraft/cli/restoring.py").exists()
        env = os.environ | {"OPENBLAS_NUM_THREADS": "1", "OMP_NUM_THREADS": "1", "TOKENIZERS_PARALLELISM": "false"}
        env |= {"PYTHONPATH": str(source)} if source else {}
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        self._server = subprocess.Popen(
            [sys.executable, "-m", __name__, *["scores"] * scores], cwd=REPOSITORY, env=env, **pipes
        )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._server.communicate()

    def run(self, *arguments, fault=None, at=0):
        """Its exit status and output. With a `fault`, as in faults.py, the status is None if that was never reached."""
        print(json.dumps([list(map(str, arguments)), fault, at]), file=self._server.stdin, flush=True)
        status, output = json.loads(self._server.stdout.readline())
        assert "Traceback" not in output, output
        return None if status == _NEVER_REACHED else status, output


@cache
def shared():
    """One for all tests of this process. It ends when its input does."""
    return Direct()


def _unplug():
    from tests.support.without_prefect import unplug

    merge = unplug()
    return lambda name, leave, verbose, **parameters: merge(**parameters)


def _in_a_fork(arguments, fault, at, output):
    from regraft.cli import main
    from tests.support.faults import arm

    for stream in (1, 2):
        os.dup2(output.fileno(), stream)
    changes_left = iter(range(at, 0, -1))
    if fault:
        arm(fault, changes_left)
    try:
        status = main(arguments)
    except BaseException:
        traceback.print_exc()
        status = 1
    sys.stdout.flush()
    os._exit(_NEVER_REACHED if next(changes_left, None) else status)


def _warm_up_scoring():
    """Imports what scoring needs. The report's plots are left out: they take seconds, and can lose nothing."""
    import transformers

    from regraft.evaluate import measuring, plots  # noqa: F401

    plots.plots = lambda overview: {}
    for name in ("LlamaForCausalLM", "AutoModelForCausalLM", "AutoTokenizer", "PreTrainedTokenizerFast"):
        getattr(transformers, name)


def _serve():
    import gc
    import pkgutil
    from importlib import import_module

    import regraft.cli.merging
    from regraft.config import MergeConfig
    from regraft.tasks import embedded

    embedded.run_flow = _unplug()
    for package in ("cli", "graft", "graft.undo", "publish", "retention", "weights"):
        for module in pkgutil.iter_modules([str(Path(regraft.__file__).parent / package.replace(".", "/"))]):
            if module.name not in _HEAVY:
                import_module(f"regraft.{package}.{module.name}")
    MergeConfig().model_dump()
    assert "torch" not in sys.modules
    if "scores" in sys.argv:
        _warm_up_scoring()
    gc.freeze()
    for line in sys.stdin:
        with tempfile.TemporaryFile() as output:
            if not (child := os.fork()):
                _in_a_fork(*json.loads(line), output)
            status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
            output.seek(0)
            print(json.dumps([status, output.read().decode(errors="replace")]), flush=True)


if __name__ == "__main__":
    _serve()
