"""Runs commands with no Prefect engine and no children, each in a fork of one warm process, so that thousands
are affordable. It imports no torch, and also runs the first release."""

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
    """`source` is the `src` folder of another checkout to run."""

    def __init__(self, source=None):
        env = os.environ | {"OPENBLAS_NUM_THREADS": "1"} | ({"PYTHONPATH": str(source)} if source else {})
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        self._server = subprocess.Popen([sys.executable, "-m", __name__], cwd=REPOSITORY, env=env, **pipes)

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


def _unplug_the_first_release():
    from regraft.merging import work as module
    from regraft.merging.outcome import conclude
    from regraft.merging.watcher import Steps, Watcher

    from regraft.config import with_cleanup

    def run_flow(name, root, watch, cleanup, config):
        config = with_cleanup(config, cleanup)
        work = module.Work(Path(root), None, config.graft, config.merge, config.retention, None, config.publish)
        work._call = lambda subject, call, *_, **__: call()
        work.prepare(config.model)

        def graft(checkpoint):
            return work.graft(checkpoint) and work.verify(checkpoint)

        watcher = Watcher(work, Steps(graft, work.clean_up, work.evaluate, work.publish, work.back_up))
        watcher.run()
        return conclude(work, watcher, "once")

    module.send_progress = None
    return run_flow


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


def _serve():
    import gc
    import pkgutil
    from importlib import import_module
    from importlib.util import find_spec

    import regraft.cli.merging
    from regraft.config import MergeConfig
    from regraft.tasks import embedded

    embedded.run_flow = _unplug_the_first_release() if find_spec("regraft.merging") else _unplug()
    for package in ("cli", "graft", "graft.undo", "publish", "retention", "weights"):
        for module in pkgutil.iter_modules([str(Path(regraft.__file__).parent / package.replace(".", "/"))]):
            if module.name not in _HEAVY:
                import_module(f"regraft.{package}.{module.name}")
    MergeConfig().model_dump()
    assert "torch" not in sys.modules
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
