"""Runs the children that graft and verify on the nodes of a Ray cluster, through prefect-ray's task runner.

The runner lives in a child process, because Ray ends a process that loses its cluster, and the flow's process may be
supervising a trainer.
"""

import logging
import os
import socket
import threading
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from importlib.metadata import version
from importlib.util import find_spec
from logging.handlers import BufferingHandler
from pathlib import Path
from typing import Any

import cloudpickle
from prefect import task
from prefect.cache_policies import NO_CACHE
from prefect.context import hydrated_context, serialize_context
from prefect.settings import PREFECT_CLIENT_SERVER_VERSION_CHECK_ENABLED, temporary_settings

from regraft.core.errors import BusyError, InputError, RegraftError, StoppedError, TransientError, UsageError
from regraft.core.formatting import counted
from regraft.core.process.pool import Result, call_in_child
from regraft.graft.sources import ResidualSource
from regraft.run.locks import lock_in

_CONNECT_SECONDS = 10

log = logging.getLogger(__name__)
Lines = list[tuple[int, str]]  # Log records: each one's level and text.


class Cluster:
    """Runs calls on the nodes of a Ray cluster.

    Each call goes to the node with the fewest running calls, or to another if that node is gone.
    """

    def __init__(self, address: str, root: Path, residual_source: ResidualSource, stop: threading.Event) -> None:
        if not find_spec("prefect_ray"):
            raise UsageError("graft.cluster needs prefect-ray. In a checkout: pip install '.[ray]'")
        self._address, self._choosing = address, threading.Lock()
        # Other machines cannot reach a server on loopback, and only this check would stop a task there.
        with temporary_settings({PREFECT_CLIENT_SERVER_VERSION_CHECK_ENABLED: False}):
            self._context = cloudpickle.dumps(serialize_context() | {"task_run_context": {}})  # That cannot be pickled.
        root.mkdir(parents=True, exist_ok=True)
        lock = f"cluster-{os.urandom(4).hex()}"
        with lock_in(root, lock, root):
            check = partial(_check_node, root, lock, residual_source, version("regraft"))
            nodes = call_in_child(address, partial(_checked_nodes, address, self._context, check), stop)
        self._calls, self.size = Counter(dict.fromkeys(nodes, 0)), len(nodes)
        log.info("grafting on %s of the Ray cluster %s", counted(self.size, "node"), address)

    def call(self, subject: str, call: Callable[[], Result], stop: threading.Event) -> Result:
        with self._choosing:
            node = min(self._calls, key=self._calls.__getitem__)
            self._calls[node] += 1
        try:
            there = partial(_announced, subject, call)
            outcome: Result | RegraftError = call_in_child(
                subject, partial(_on_node, self._address, self._context, node, subject, there), stop
            )
        except StoppedError:
            raise
        except RegraftError as error:  # The call's own errors come back as its outcome.
            raise TransientError(f"{subject}: the Ray cluster failed: {error}") from None
        finally:
            with self._choosing:
                self._calls[node] -= 1
        if isinstance(outcome, RegraftError):
            raise outcome
        return outcome


@contextmanager
def _task_runner(address: str, context: bytes) -> Iterator[Any]:
    from prefect_ray.task_runners import RayTaskRunner

    try:
        if address != "auto":  # Ray would keep trying for many minutes.
            host, _, port = address.removeprefix("ray://").rpartition(":")
            socket.create_connection((host.strip("[]"), int(port)), _CONNECT_SECONDS).close()
        # Given `auto` as its own address, the runner would start a new cluster.
        runner = RayTaskRunner(init_kwargs={"address": address, "log_to_driver": False})
        with hydrated_context(cloudpickle.loads(context)), runner:
            yield runner
    except (OSError, OverflowError) as error:
        raise TransientError(
            f"{address}: no Ray cluster answers ({error}). Start it, or correct graft.cluster."
        ) from None


def _submit(runner: Any, node: str, subject: str, call: Callable[[], object], *, or_another: bool) -> Any:
    from prefect_ray.context import remote_options
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

    # Ray itself runs a task again whose worker dies.
    with remote_options(num_cpus=0, scheduling_strategy=NodeAffinitySchedulingStrategy(node, soft=or_another)):
        return runner.submit(on_a_node, {"subject": subject, "call": call})


def _outcome(future: Any) -> Any:
    try:
        outcome, lines = future.result()
    except Exception as error:  # Ray has many kinds, for lost workers and for code that a node cannot load.
        cause = str(error).strip().rpartition("\n")[2]
        raise TransientError(f"{type(error).__name__}: {cause} Is every node up, with regraft installed?") from None
    for level, text in lines:
        log.log(level, "%s", text)
    return outcome


def _on_node(address: str, context: bytes, node: str, subject: str, call: Callable[[], object]) -> Any:
    with _task_runner(address, context) as runner:
        return _outcome(_submit(runner, node, subject, call, or_another=True))


def _checked_nodes(address: str, context: bytes, check: Callable[[], None]) -> list[str]:
    """Runs `check` on each live Ray node that has CPUs, and returns the ids of those nodes.

    A head node that was started with no CPUs is not meant to do any work.
    """
    import ray

    with _task_runner(address, context) as runner:
        nodes = [node["NodeID"] for node in ray.nodes() if node["Alive"] and node["Resources"].get("CPU")]
        if not nodes:
            raise TransientError(
                f"{address}: this Ray cluster has no node with a CPU to graft on. "
                "On a worker machine, run `ray start --address HOST:PORT` with the address of the head node."
            )
        for future in [_submit(runner, node, "check", check, or_another=False) for node in nodes]:
            if error := _outcome(future):
                raise error
    return nodes


@task(task_run_name="{subject} on a node", cache_policy=NO_CACHE, persist_result=False)
def on_a_node(subject: str, call: Callable[[], object]) -> tuple[object, Lines]:
    """Runs `call` on a Ray node, and returns its result or error with its log lines.

    The log is returned because a node might not be able to reach Prefect's server.
    """
    ours, kept = logging.getLogger("regraft"), BufferingHandler(10_000)
    ours.handlers = [kept]
    ours.setLevel(logging.INFO)
    try:
        outcome = call()
    except RegraftError as error:
        outcome = error
    return outcome, [(record.levelno, record.getMessage()) for record in kept.buffer]


def _announced(subject: str, call: Callable[[], Result]) -> Result:
    import ray

    log.info("%s: on node %s (%s)", subject, ray.get_runtime_context().get_node_id()[:8], socket.gethostname())
    return call()


def _check_node(root: Path, lock: str, residual_source: ResidualSource, our_version: str) -> None:
    node = f"the Ray node {socket.gethostname()}"
    if version("regraft") != our_version:
        raise InputError(f"{node} has regraft {version('regraft')}, not {our_version}. Install the same on all.")
    for source in residual_source.by_role().values():
        if not source.folder.is_dir():
            raise InputError(f"{source.folder}: {node} does not see it. Put it, or HF_HOME, on the shared storage.")
    with suppress(BusyError):  # As it should be: the flow holds this lock.
        with suppress(OSError), lock_in(root, lock, root):
            pass
        raise InputError(f"{root}: {node} does not share it, or its locks. Mount it there at this path, with flock.")
