"""Runs commands with no Prefect engine and no children, each in a fork of one warm process, so that thousands
are affordable. It also runs an earlier release."""

import json
import os
import subprocess
import sys
import tempfile
import traceback
from contextlib import suppress
from functools import cache
from importlib import import_module
from pathlib import Path

REPOSITORY = Path(__file__).parents[2]
_NEVER_REACHED = 99
_HEAVY = ("torch", "transformers", "datasets", "matplotlib", "huggingface_hub", "openai", "pyarrow")


class Direct:
    """`source` is the `src` folder of release 0.1, to run that. With `scores`, the warm process imports torch too."""

    def __init__(self, source=None, *, scores=False):
        self.can_restore = source is None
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


def _module_names():
    """Of the checkout that is run. An earlier release has other packages than today's."""
    import pkgutil

    import regraft

    return [module.name for module in pkgutil.walk_packages(regraft.__path__, "regraft.") if "__" not in module.name]


def _import_what_is_light():
    sys.modules.update(dict.fromkeys(_HEAVY))  # Importing one of these now fails.
    for name in _module_names():
        with suppress(ImportError):
            import_module(name)
    for name in _HEAVY:
        del sys.modules[name]


def _build_validators():
    """pydantic builds each on its first use, which would be again in every fork."""
    from pydantic import BaseModel

    from regraft.graft import manifest
    from regraft.graft.undo.record import UndoRecord

    classes = [BaseModel]
    for kind in classes:
        classes += kind.__subclasses__()
        if kind.__module__.startswith("regraft."):
            kind.model_rebuild(raise_errors=False)
    for kind in (manifest.Manifest, UndoRecord):
        manifest._adapter(kind)


def _warm_up_scoring():
    """Imports what scoring needs. The report's plots are left out: they take seconds, and can lose nothing."""
    import transformers

    for name in _module_names():
        if name.endswith(("evaluate.measuring", "evaluate.losses", "inference.local")):
            import_module(name)
        elif name.endswith(".plots"):
            import_module(name).plots = lambda overview: {}
    for name in ("LlamaForCausalLM", "AutoModelForCausalLM", "AutoTokenizer", "PreTrainedTokenizerFast"):
        getattr(transformers, name)
    import_module("transformers.conversion_mapping").get_checkpoint_conversion_mapping("llama")  # It builds a table.


def _serve():
    import gc

    from regraft.tasks import embedded

    embedded.run_flow = _unplug()
    _import_what_is_light()
    _build_validators()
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
