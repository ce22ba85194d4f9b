"""Speed and memory of one model on one backend.

python -m capsnets.benchmark '{"name": "vmg"}' kernel cuda 32 3
"""

import ctypes
import gc
import json
import platform
import re
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from capsnets.formats.onnx import example_images
from capsnets.models import Classifier
from capsnets.models.registry import create_blank_model, default_options
from capsnets.samples import sample_logits
from capsnets.uncertainty import Predictor

SAMPLES = 100  # draws of the weights, as in the paper


def seconds_per_call(call: Callable[[], object], seconds: float, device: torch.device) -> float:
    """The median over rounds. On a GPU a round is many calls, so that launches overlap as they do in training."""
    calls, times, end = 10 if device.type == "cuda" else 1, list[float](), time.perf_counter() + seconds
    while len(times) < 3 or time.perf_counter() < end:
        start = time.perf_counter()
        for _ in range(calls):
            call()
        if device.type == "cuda":
            torch.cuda.synchronize()
        times.append((time.perf_counter() - start) / calls)
    return statistics.median(times)


@torch.no_grad()
def inference_rate(model: Classifier, batches: Any) -> float:
    """Samples a second for one forward pass, at the posterior mean."""
    device = next(model.parameters()).device
    model(example_images(model).to(device)).cpu()
    start = time.perf_counter()
    count = sum(len(sample_logits(model, batch.to(device)).cpu()) for batch in batches)
    return count / (time.perf_counter() - start)


def _resident(field: str) -> int:
    return 1024 * int(re.findall(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[0])


def _added_memory(step: Callable[[], object], device: torch.device) -> float | None:
    """The most that three steps hold, in MB, above a process that has just given back all that it can."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        step()
        return (torch.cuda.max_memory_allocated() - before) / 1e6
    if platform.libc_ver()[0] != "glibc":
        return None
    if pool := sys.modules.get("capsnets.kernels.cpu.memory"):
        pool.release_spare()
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    try:
        Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    except OSError:
        return None
    before = _resident("VmRSS")
    for _ in range(3):
        step()
    return (_resident("VmHWM") - before) / 1e6


def measure(spec: dict[str, Any], backend: str, device: torch.device, batch: int, seconds: float) -> dict[str, Any]:
    """`backend` is `kernel`, `reference` or `compiled`. A step is forward, cross-entropy, backward and Adam."""
    torch.manual_seed(0)
    kernel = "triton" if device.type == "cuda" else "numba"
    model = create_blank_model(**spec, backend=kernel if backend == "kernel" else "reference").to(device)
    network: Any = torch.compile(model) if backend == "compiled" else model
    optimizer = torch.optim.Adam(model.parameters(), fused=True)
    images = torch.rand(batch, model.input.channels, model.input.size, model.input.size, device=device)
    labels = torch.randint(model.num_classes, (batch,), device=device)

    def step() -> None:
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(network(images), labels).backward()
        optimizer.step()

    for _ in range(3):
        step()
    result = {"params": model.count_parameters(), "memory_mb": _added_memory(step, device)}
    result["train_images_per_second"] = batch / seconds_per_call(step, seconds, device)
    model.eval()
    with torch.no_grad():
        network(images)
        result["inference_images_per_second"] = batch / seconds_per_call(lambda: network(images), seconds, device)
    predictor = Predictor(model, SAMPLES)
    if backend == "kernel" or "backend" not in default_options(spec["name"]):  # the reference's draws take minutes
        for part in images[:1], images:
            predictor(part)
        result["latency_ms"] = 1000 * seconds_per_call(lambda: predictor(images[:1]), seconds, device)
        result["sampled_images_per_second"] = batch / seconds_per_call(lambda: predictor(images), seconds, device)
    return result


if __name__ == "__main__":
    spec, backend, device, batch, seconds = sys.argv[1:]
    print(json.dumps(measure(json.loads(spec), backend, torch.device(device), int(batch), float(seconds))))
