"""A contender in a process of its own: `Worker` is the near end, `serve` the far one."""

import contextlib
import importlib
import os
import pickle
import socket
import subprocess
import sys
import time
import traceback
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, Self

from benchmarks.cases import Case
from benchmarks.inputs import make_inputs

TIMEOUT_SECONDS = 300


class ContenderError(Exception):
    """A contender raised, crashed, hung or answered wrongly."""


class Worker:
    """Starts on the first request, and again after a crash. Requests block, so workers take turns."""

    def __init__(
        self, contender: str, python: str = sys.executable, launcher: Sequence[str] = (), **environment: str
    ) -> None:
        self.contender = contender
        self._command = [*launcher, python, "-m", "benchmarks.worker", contender]
        self._environment = environment
        self._process: subprocess.Popen[bytes] | None = None

    def ask(self, request: str, *arguments: Any) -> Any:
        """Calls a function of the contender's module, or a method of the `Program` that it last prepared."""
        try:
            process = self._process or self._start()
        except OSError as error:
            raise ContenderError(f"{self.contender} did not start: {error}") from error
        try:
            self._socket.sendall(pickle.dumps((request, arguments), protocol=5))
            with self._socket.makefile("rb") as replies:
                succeeded, reply = pickle.load(replies)
        except TimeoutError as error:
            self.close()
            raise ContenderError(f"{self.contender} gave no answer in {TIMEOUT_SECONDS} s") from error
        except (OSError, EOFError, pickle.UnpicklingError) as error:
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(5)
            self.close()
            raise ContenderError(f"{self.contender} crashed with status {process.returncode}") from error
        if not succeeded:
            raise ContenderError(f"{self.contender} {reply}")
        return reply

    def close(self) -> None:
        if self._process:
            self._process.kill()
            self._process.wait()
            self._socket.close()
            self._process = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _start(self) -> subprocess.Popen[bytes]:
        self._socket, far_end = socket.socketpair()
        self._socket.settimeout(TIMEOUT_SECONDS)
        with far_end:
            self._process = subprocess.Popen(
                [*self._command, str(far_end.fileno())],
                cwd=Path(__file__).parent.parent,
                env=os.environ | {"JAX_PLATFORMS": "cpu"} | self._environment,
                pass_fds=[far_end.fileno()],
            )
        return self._process


@contextlib.contextmanager
def prepared(*entrants: tuple[Worker, Case]) -> Iterator[list[Worker]]:
    """The workers, each ready to run its case, until the block ends."""
    with contextlib.ExitStack() as stack:
        for worker, case in entrants:
            stack.enter_context(worker).ask("prepare", case, make_inputs(case))
        yield [worker for worker, _ in entrants]


def serve(contender: str, connection: socket.socket) -> None:
    module = importlib.import_module(f"benchmarks.contenders.{contender}")
    program = None
    requests = connection.makefile("rb")
    while requests.peek():
        request, arguments = pickle.load(requests)
        reply: tuple[bool, Any]
        try:
            if request == "prepare":
                program = None  # Frees the last case first.
                program = module.prepare(*arguments)
                reply = True, None
            else:
                reply = True, getattr(module if hasattr(module, request) else program, request)(*arguments)
        except Exception as error:  # noqa: BLE001 (whatever a contender raises is a result)
            traceback.print_exc()
            reply = False, f"raised {type(error).__name__}: {error}".splitlines()[0]
        if request.endswith("_seconds"):
            _wait_until_idle()
        connection.sendall(pickle.dumps(reply, protocol=5))


def _wait_until_idle(pause: float = 0.005, attempts: int = 60) -> None:
    """Thread pools spin for a while after their work, which would slow the next contender."""
    for _ in range(attempts):
        before = time.process_time()
        time.sleep(pause)
        if time.process_time() - before < pause / 10:
            return


if __name__ == "__main__":
    with contextlib.suppress(KeyboardInterrupt):
        serve(sys.argv[1], socket.socket(fileno=int(sys.argv[2])))
