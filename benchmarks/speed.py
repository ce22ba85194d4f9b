"""This checkout's speed against another's: python -m benchmarks.speed OTHER_CHECKOUT [MEASURE ...]

Each checkout runs in a process of its own, and the two take short turns, since a shared machine's speed drifts within
seconds. Run it on an idle machine. It uses only what every release offers.
"""

import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path

_FEWEST_TURNS = 5
_SECONDS_A_MEASURE = 20
_SECONDS_A_TURN = 0.25
_REST = 0.05  # lets the other process's threads stop spinning
_WIDTHS = {"vmg": (32, 4, 8, 8), "vb": (64, 8, 16, 16), "em": (64, 8, 16, 16)}  # with a 5x5 stem, as in the VB code

Call = Callable[[], object]


def _step(name: str) -> Call:
    import torch

    import capsnets

    model = capsnets.create_model(name, stem_kernel=5, widths=_WIDTHS[name])
    optimizer = torch.optim.Adam(model.parameters())
    images = torch.rand(32, 1, 32, 32)
    labels = torch.randint(10, (32,))

    def step() -> None:
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(images), labels).backward()
        optimizer.step()

    return step


def _default_step() -> Call:
    """A step of `vmg` as each checkout trains it by default."""
    import torch

    import capsnets
    from capsnets.recipe import total_kl

    model = capsnets.create_model("vmg")
    optimizer = capsnets.Recipe.for_model("vmg").optimizer(model)
    images = torch.rand(32, 1, 32, 32)
    labels = torch.randint(10, (32,))

    def step() -> None:
        optimizer.zero_grad()
        loss, kl = torch.nn.functional.cross_entropy(model(images), labels), total_kl(model)
        (loss if kl is None else loss + kl / 10_000).backward()
        optimizer.step()

    return step


def _draws(images: int) -> Call:
    import torch

    import capsnets

    return partial(capsnets.Predictor(capsnets.create_model("vmg"), 100), torch.rand(images, 1, 32, 32))


def _predict(logger: str) -> None:
    from PIL import Image

    checkpoint = Path(__file__).parents[1] / "tests/stored/v1/checkpoints/best.ckpt"
    with tempfile.TemporaryDirectory() as folder:
        Image.radial_gradient("L").save(f"{folder}/scan.png")
        overrides = f"ckpt={checkpoint}", f"input={folder}/scan.png", f"logger={logger}", f"out={folder}/run"
        subprocess.run([sys.executable, "run.py", "task=predict", *overrides], check=True, capture_output=True)


def _command(logger: str) -> Call:
    return partial(_predict, logger)


MEASURES: dict[str, Callable[[], Call]] = {
    **{f"step_{name}": cache(partial(_step, name)) for name in _WIDTHS},
    "step_default": cache(_default_step),
    **{f"draws_{images}": cache(partial(_draws, images)) for images in (1, 32)},
    **{f"predict_{logger}": partial(_command, logger) for logger in ("csv", "wandb")},
}


def _serve() -> None:
    """For each name that comes in, the median time of one turn's calls."""
    sys.path.insert(0, str(Path.cwd()))
    for name in sys.stdin:
        call = MEASURES[name.strip()]()
        times: list[float] = []
        while sum(times) < _SECONDS_A_TURN:
            start = time.perf_counter()
            call()
            times.append(time.perf_counter() - start)
        print(statistics.median(times), flush=True)


def _turn(process: subprocess.Popen[str], name: str) -> float:
    assert process.stdout
    time.sleep(_REST)
    print(name, file=process.stdin, flush=True)
    return float(process.stdout.readline())


def _compare(processes: list[subprocess.Popen[str]], name: str) -> str:
    for process in processes:
        _turn(process, name)  # loads the kernel
    turns: list[list[float]] = []
    end = time.monotonic() + _SECONDS_A_MEASURE
    while len(turns) < _FEWEST_TURNS or time.monotonic() < end:
        turns.append([_turn(process, name) for process in processes])
    theirs, ours = (1000 * statistics.median(side) for side in zip(*turns, strict=True))
    low, middle, high = statistics.quantiles([there / here for there, here in turns])
    ratio = f"{middle:.2f} times as fast (quartiles {low:.2f} and {high:.2f})"
    return f"{name}: {theirs:,.1f} ms there, {ours:,.1f} ms here, {ratio}"


def main(other: str, *chosen: str) -> None:
    if other == "--serve":
        return _serve()
    command = [sys.executable, "-P", __file__, "--serve"]
    start = partial(subprocess.Popen, command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
    with start(cwd=other) as theirs, start(cwd=Path(__file__).parents[1]) as ours:
        for name in chosen or MEASURES:
            print(_compare([theirs, ours], name), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
