import functools
import gc
import http.server
import json
import logging
import os
import random
import signal
import sys
import tempfile
import threading
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from dataclasses import replace

import httpx
import pytest
import yaml
from huggingface_hub.constants import HF_HOME
from hypothesis import settings
from prefect.settings import PREFECT_API_URL, temporary_settings

from regraft.cli import main
from regraft.cli.common.variables import MERGE_VARIABLES
from regraft.core.errors import TransientError
from regraft.core.process.pool import InProcessPool, Pool
from regraft.core.process.ports import free_port
from regraft.core.process.supervisor import started
from regraft.flows.config import MergeConfig, assignment, load_run_config, overlay
from regraft.stages.graft.stage import Graft
from regraft.tasks.servers import api_url, full_command
from regraft.train.launch.backends import backend_of
from regraft.train.launch.session import Session
from tests.support.commands import REPOSITORY, Started, wait_until
from tests.support.installing import install
from tests.support.models import WORDS, add_checkpoint, make_family
from tests.support.nvml import pynvml
from tests.support.without_prefect import unplug

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")
gc.set_threshold(50_000)
logging.getLogger().handlers.clear()  # Importing Prefect has put its console there.


@pytest.fixture(scope="session", autouse=True)
def clean_environment(tmp_path_factory):
    """No test reads the developer's Prefect profile or script variables, or takes both cores."""
    theirs = (*MERGE_VARIABLES, "ROOT", "WATCH", "CLEANUP", "DAIMON_CONFIG", "VENV_DIR")
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name in theirs or name.startswith("PREFECT_")]:
            patch.delenv(name)
        patch.setenv("PREFECT_HOME", str(tmp_path_factory.mktemp("prefect")))
        patch.setenv("HF_HOME", HF_HOME)  # The hub's cache stays where it is, and converted documents go elsewhere.
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        patch.setenv("OMP_NUM_THREADS", "1")
        patch.setenv("PYTHONPATH", str(REPOSITORY / "tests/support/site"), prepend=os.pathsep)
        # A shell's background job ignores Ctrl-C, and every command that a test starts would inherit that.
        signal.signal(signal.SIGINT, signal.default_int_handler)
        yield


@pytest.fixture(scope="session")
def shared_family(tmp_path_factory):
    return make_family(tmp_path_factory.mktemp("family"))


@pytest.fixture
def family(shared_family, tmp_path):
    return shared_family.copy_to(tmp_path)


@pytest.fixture
def root(family, tmp_path):
    """A run's folder with three checkpoints, whose natural order is not their alphabetical one."""
    for step in (9, 10, 100):
        add_checkpoint(tmp_path / "run", family, step)
    return tmp_path / "run"


@contextmanager
def _server(port):
    with tempfile.TemporaryDirectory() as home:
        command = full_command(port)
        theirs = {name for name in os.environ if name.startswith("PREFECT_")}
        argv = [
            "env",
            *(f"--unset={name}" for name in theirs - command.env.keys()),
            f"PREFECT_HOME={home}",
            *command.argv,
        ]
        with started(replace(command, argv=argv, grace=0)):
            yield port


@pytest.hookimpl(optionalhook=True)
def pytest_configure_node(node):
    """All workers share one server, which starts while they collect."""
    if not hasattr(node.config, "server_port"):
        stack = ExitStack()
        node.config.add_cleanup(stack.close)
        node.config.server_port = stack.enter_context(_server(free_port()))
    node.workerinput["server_port"] = node.config.server_port


@pytest.fixture(scope="session")
def server(request, clean_environment):
    """The address of a real Prefect server. Sharing one spares each test the start of an embedded one."""
    shared = getattr(request.config, "workerinput", {}).get("server_port")
    with nullcontext(shared) if shared else _server(free_port()) as port:

        def answers():
            with suppress(httpx.TransportError):
                return httpx.get(f"{api_url(port)}/health", trust_env=False).is_success

        wait_until(answers, interval=0.2)
        yield api_url(port)


@pytest.fixture
def start():
    commands = []

    def start_one(*arguments, **options):
        commands.append(Started(*arguments, **options))
        return commands[-1]

    yield start_one
    for each in commands:
        each.kill_all()


@pytest.fixture(
    scope="session", params=[pytest.param(kind, marks=pytest.mark.xdist_group(kind)) for kind in ("wheel", "git")]
)
def installed(request, tmp_path_factory):
    yield from install(request.param, tmp_path_factory.mktemp(request.param))


@pytest.fixture
def flow(start, server):
    """Starts a `regraft` command that runs a flow."""
    return lambda *arguments, env=None, **options: start(
        "regraft", *arguments, env={"PREFECT_API_URL": server, **(env or {})}, **options
    )


@pytest.fixture
def flow_here(cli, server, monkeypatch):
    """Runs a `regraft` command with its real flow in this process, as `cli` does, with no children but a trainer."""
    monkeypatch.setattr("regraft.tasks.run.Pool", InProcessPool)
    monkeypatch.setattr("regraft.tasks.embedded._RECORDING_SECONDS", 600)  # Giving up would end this process.
    with temporary_settings({PREFECT_API_URL: server}):
        yield cli


@pytest.fixture
def webhook(start):
    """Saves a notification block, with these variables set. Returns the flag that names it, and what it is sent."""
    received = []

    class Hook(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            received.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            self.send_response(204)
            self.end_headers()

    def save(**env):
        code = (
            "import sys; from prefect.blocks.notifications import CustomWebhookNotificationBlock as Block\n"
            "data = {'subject': '{{subject}}', 'body': '{{body}}'}\n"
            "Block(name='team', url=sys.argv[1], json_data=data).save('team', overwrite=True)"
        )
        start("python", "-c", code, f"http://127.0.0.1:{hook.server_port}/secret-path", env=env).finish(linger=20)
        return "--set=notify=[custom-webhook/team]", received

    with http.server.HTTPServer(("127.0.0.1", 0), Hook) as hook:
        threading.Thread(target=hook.serve_forever, daemon=True).start()
        yield save
        hook.shutdown()


@pytest.fixture
def cli(capsys):
    """Runs a `regraft` command in this process, checks its exit status, and returns its output."""

    def run(*arguments, status=0):
        capsys.readouterr()
        logger, handler = logging.getLogger("regraft"), signal.getsignal(signal.SIGTERM)
        try:
            actual = main(list(map(str, arguments)))
        except SystemExit as error:
            actual = error.code
        finally:
            logger.handlers, logger.propagate = [], True
            signal.signal(signal.SIGTERM, handler)
        out, err = capsys.readouterr()
        assert actual == status, out + err
        return out if "--json" in arguments and not status else out + err

    return run


@pytest.fixture
def merge(root, family):
    """Runs the merge flow in this process, and returns the names of the checkpoints that it grafted."""

    def run(mode="once", *, model=None, before_graft=None, redo_final=False, root=root, **settings):
        sections = {key: settings.pop(key) for key in MergeConfig.model_fields if key in settings}
        given = {key: value for key, value in sections.items() if value is not None}
        config = MergeConfig.model_validate({**given, "model": model or family.pair, "merge": settings})
        grafted, graft = [], Graft.run

        def noting(stage, context, action, progress):
            if before_graft:
                before_graft(action.model.checkpoint)
            if done := graft(stage, context, action, progress):
                grafted.append(action.name)
            return done

        with pytest.MonkeyPatch.context() as patch:
            flow = unplug(patch.setattr)
            patch.setattr(Graft, "run", noting)
            # A client reads its endpoint when it is imported, so only a new process would find a test's stand-in.
            if not all(url.startswith("/") for url in config.publish.destinations):
                patch.setattr("regraft.tasks.run.Pool", Pool)
            flow(str(root), config=config, watch=mode == "watch", scheduled=mode == "scheduled", redo_final=redo_final)
        return grafted

    return run


@pytest.fixture
def states(cli):
    return lambda root: {
        each["name"]: each["state"] for each in json.loads(cli("status", root, "--json"))["checkpoints"]
    }


@pytest.fixture
def gpus(monkeypatch):
    """Gives this process, and its children, a machine with these GPUs."""
    folder = str(REPOSITORY / "tests/support/nvml")
    monkeypatch.setitem(sys.modules, "pynvml", pynvml)
    monkeypatch.setenv("PYTHONPATH", folder, prepend=os.pathsep)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    return lambda *cards: monkeypatch.setenv("FAKE_GPUS", json.dumps(cards))


@pytest.fixture
def config(family, tmp_path):
    """Writes the config of a short run of the tiny model. Each argument is a `--set` assignment."""
    words = random.Random(0)
    records = (json.dumps({"text": " ".join(words.choices(WORDS, k=30))}) for _ in range(40))
    (tmp_path / "corpus.jsonl").write_text("\n".join(records) + "\n")
    arguments = {"max_steps": 4, "save_steps": 2, "learning_rate": 1e-4, "per_device_train_batch_size": 2}
    defaults = {
        "model": {"base": "base", "instruct": "instruct"},
        "data": {"train": "corpus.jsonl", "max_length": 16},
        "output_dir": "out",
        "train": {"device": "cpu", "retry_cooldown_seconds": 0, "args": arguments},
    }

    def write(*assignments, name="run.yaml", **sections):
        settings = functools.reduce(overlay, map(assignment, assignments), defaults | sections)
        (tmp_path / name).write_text(yaml.safe_dump(settings))
        return tmp_path / name

    return write


@pytest.fixture
def train():
    """Trains as the flows do, with their retries, but without Prefect and preflight."""

    def run(path, stop=None, restart=False, on_progress=lambda share, summary: None):
        settings = load_run_config(path)
        job = settings.job()
        session = Session(job, backend_of(job).batch, stop or threading.Event(), lambda: None, on_progress)
        with session.claiming(settings.for_run_file(), restart):
            while True:
                try:
                    return session.train()
                except TransientError as error:
                    logging.getLogger("regraft").warning("retrying: %s", error)

    return run
