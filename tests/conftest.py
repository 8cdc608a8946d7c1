import logging
import os
import signal

import pytest
from hypothesis import settings

from regraft.cli import main
from regraft.cli.variables import MERGE_VARIABLES
from regraft.process.ports import free_port
from regraft.tasks.servers import api_url, full_command, serving
from tests.support.commands import Started
from tests.support.models import add_checkpoint, make_family

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def clean_environment(tmp_path_factory):
    """No test reads the developer's Prefect profile or script variables, or takes both cores."""
    theirs = (*MERGE_VARIABLES, "ROOT", "WATCH", "CLEANUP", "DAIMON_CONFIG", "VENV_DIR")
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name in theirs or name.startswith("PREFECT_")]:
            patch.delenv(name)
        patch.setenv("PREFECT_HOME", str(tmp_path_factory.mktemp("prefect")))
        patch.setenv("OMP_NUM_THREADS", "1")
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


@pytest.fixture(scope="session")
def server(clean_environment, tmp_path_factory):
    """The address of a real Prefect server. Sharing one spares each test the start of an embedded one."""
    port, home = free_port(), tmp_path_factory.mktemp("server")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PREFECT_HOME", str(home))
        with serving(full_command(port), port, home):
            patch.undo()
            yield api_url(port)


@pytest.fixture
def start():
    started = []

    def start_one(*arguments, **options):
        started.append(Started(*arguments, **options))
        return started[-1]

    yield start_one
    for each in started:
        each.kill_all()


@pytest.fixture
def flow(start, server):
    """Starts a `regraft` command that runs a flow."""
    return lambda *arguments, env=None, **options: start(
        "regraft", *arguments, env={"PREFECT_API_URL": server, **(env or {})}, **options
    )


@pytest.fixture
def cli(capsys):
    """Runs a `regraft` command in this process, checks its exit status, and returns its output."""

    def run(*arguments, status=0):
        logger, handler = logging.getLogger("regraft"), signal.getsignal(signal.SIGTERM)
        try:
            actual = main(list(map(str, arguments)))
        except SystemExit as error:
            actual = error.code
        finally:
            logger.handlers, logger.propagate = [], True
            signal.signal(signal.SIGTERM, handler)
        output = "".join(capsys.readouterr())
        assert actual == status, output
        return output

    return run
