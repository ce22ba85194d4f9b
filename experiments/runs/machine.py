"""The machine that a job runs on."""

import ctypes
import platform
import subprocess
from pathlib import Path

import torch

_DEFAULT_THREADS = torch.get_num_threads()
_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4


def keep_freed_memory() -> None:
    """Stop glibc from returning each large tensor to the system: faulting it back in can take half of a step."""
    if platform.libc_ver()[0] == "glibc":
        library = ctypes.CDLL(None)
        library.mallopt(_M_MMAP_MAX, 0)
        library.mallopt(_M_TRIM_THRESHOLD, 2**30)


def share_threads(threads: int | None, parallel_jobs: int = 1) -> None:
    if threads is None and parallel_jobs > 1:
        from joblib import cpu_count

        threads = max(1, cpu_count(only_physical_cores=True) // parallel_jobs)
    torch.set_num_threads(threads or _DEFAULT_THREADS)


def describe_hardware(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    name = next((line.partition(":")[2].strip() for line in lines if line.startswith("model name")), None)
    threads = torch.get_num_threads()
    return f"{name or platform.processor() or platform.machine()}, {threads} thread{'s' * (threads > 1)}"


def source_commit() -> str | None:
    """The checkout's commit, marked if files differ from it; None for an installed package."""
    checkout = Path(__file__).parents[2]
    if not (checkout / ".git").exists():
        return None
    try:
        command = ["git", "--no-optional-locks", "describe", "--always", "--dirty"]
        return subprocess.run(command, cwd=checkout, capture_output=True, text=True).stdout.strip() or None
    except OSError:
        return None
