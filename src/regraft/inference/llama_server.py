"""Runs llama-server on the loopback address, for as long as one GGUF file is scored or chatted with."""

from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from regraft.core.errors import InputError
from regraft.core.process.ports import free_port
from regraft.core.process.supervisor import Command, started
from regraft.inference.llama_cpp import LINES_KEPT, LlamaCpp, failure

_CONTEXT = 16_384  # For all slots together. The default is the model's whole context, whose cache can fill the memory.


def is_gguf(name: str) -> bool:
    """True if `name` is the path of a model file in llama.cpp's GGUF format, and False if it does not end in `.gguf`.

    A folder gives False too. Raises InputError if `name` ends in `.gguf`, but the file is missing or does not start
    with the bytes `GGUF`.
    """
    path = Path(name).expanduser()
    if path.suffix.lower() != ".gguf" or path.is_dir():
        return False
    if not path.is_file():
        raise InputError(f"{name}: no such file. Check the path.")
    with path.open("rb") as file:
        if file.read(4) != b"GGUF":
            raise InputError(f"{name}: is no GGUF file. Download or export it again.")
    return True


def gguf_values(file: Path) -> int:
    """Returns the number of values in a GGUF file's tensors."""
    from gguf import GGUFReader

    try:
        return sum(int(tensor.n_elements) for tensor in GGUFReader(file).tensors)
    except (ValueError, LookupError):
        raise InputError(f"{file}: is cut short or damaged. Download or export it again.") from None


@contextmanager
def serving(programs: LlamaCpp, file: Path, slots: int, *, on_cpu: bool) -> Iterator[str]:
    """Starts llama-server on a GGUF file, and yields the server's URL once it is ready."""
    import httpx

    port, lines = free_port(), deque[str](maxlen=LINES_KEPT)
    argv = [programs.program("llama-server"), "--model", str(file.absolute()), "--jinja", "--host", "127.0.0.1"]
    argv += ["--port", str(port), "--ctx-size", str(_CONTEXT), "--parallel", str(slots)]
    # A CUDA build takes memory on every GPU that it sees, even if it computes on the CPU.
    command = Command([*argv, "--n-gpu-layers", "0"], {"CUDA_VISIBLE_DEVICES": ""}) if on_cpu else Command(argv)
    with started(command) as child, httpx.Client(trust_env=False) as http:
        for tick in child.ticks(0.1):
            lines += tick
            with suppress(httpx.TransportError):
                if child.status is None and http.get(f"http://127.0.0.1:{port}/health").is_success:
                    break
        else:
            raise failure(
                f"{file}: llama-server", child.status or 0, lines, "Is the file whole, and llama.cpp new enough?"
            )
        yield f"http://127.0.0.1:{port}/v1"
