"""A CPU quota for child processes, such as a container has."""

import contextlib
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

_V1, _V2 = Path("/sys/fs/cgroup/cpu"), Path("/sys/fs/cgroup")
_MOUNT = _V1 if _V1.is_dir() else _V2
PERIOD = "100000"  # Microseconds.


def may_set_quota() -> bool:
    return os.access(_MOUNT / "cgroup.procs", os.W_OK)


@contextlib.contextmanager
def quota_of_one_core() -> Iterator[list[str]]:
    """Makes a control group, and gives the words that start a command in it. That must end before the block does."""
    group = Path(tempfile.mkdtemp(prefix="jax_xsmm_", dir=_MOUNT))
    try:
        limits = {"cpu.cfs_period_us": PERIOD, "cpu.cfs_quota_us": PERIOD}
        for name, value in (limits if _MOUNT == _V1 else {"cpu.max": f"{PERIOD} {PERIOD}"}).items():
            (group / name).write_text(value)
        yield ["sh", "-c", 'echo $$ > "$0" && exec "$@"', str(group / "cgroup.procs")]
    finally:
        group.rmdir()
