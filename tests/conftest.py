import gc
import http.server
import os
import threading
from functools import partial

import pytest
import torch

from capsnets.layers.backbone import _published
from capsnets.training.features import _memory_of
from tests.helpers import SMALL_VMG, capsnets_cli, write_classes

# Long files go first, so that no process is left alone with one. Of the first two, only one compiles the kernel.
LONGEST = "kernel", "triton", "sweeps", "study", "models", "tasks", "lightning", "faults", "project", "pretrained"


def pytest_collection_modifyitems(items):
    place = {f"test_{name}": index for index, name in enumerate(LONGEST)}
    items.sort(key=lambda item: place.get(item.path.stem, len(place)))
    gc.freeze()  # each full collection would take a second to visit the libraries' objects


@pytest.fixture(scope="session", autouse=True)
def isolated(tmp_path_factory):
    """No test sees the user's cache, data or W&B account, or the network."""
    home = tmp_path_factory.mktemp("home")
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith(("WANDB_", "CAPSNETS_"))]:
            patch.delenv(name)
        for name in "CAPSNETS_CACHE", "CAPSNETS_DATA", "WANDB_DATA_DIR", "WANDB_CACHE_DIR", "WANDB_CONFIG_DIR":
            patch.setenv(name, str(home / name))
        (home / "netrc").touch()
        patch.setenv("NETRC", str(home / "netrc"))
        patch.setenv("HF_HUB_OFFLINE", "1")
        patch.setenv("HF_HUB_CACHE", str(home / "hub"))
        patch.setenv("WANDB_MODE", "offline")
        patch.setenv("WANDB_ERROR_REPORTING", "false")
        patch.setenv("OMP_NUM_THREADS", "1")  # test processes run side by side
        torch.set_num_threads(1)
        yield


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def nothing_is_remembered():
    _published.cache_clear()
    _memory_of.cache_clear()


@pytest.fixture(autouse=True)
def figures_are_drawn_once(monkeypatch):
    """Fitting a figure's panels to its labels draws it twice more. The shared runs, made before this, still do."""
    monkeypatch.setattr("matplotlib.layout_engine.ConstrainedLayoutEngine.execute", lambda *_: None)


@pytest.fixture
def served(tmp_path, monkeypatch):
    """A folder, and its address on a local server."""
    folder = tmp_path / "served"
    folder.mkdir()
    server = http.server.HTTPServer(("127.0.0.1", 0), partial(http.server.SimpleHTTPRequestHandler, directory=folder))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    threading.Thread(target=server.serve_forever, kwargs={"poll_interval": 0.01}, daemon=True).start()
    yield folder, f"http://127.0.0.1:{server.server_port}/"
    server.shutdown()
    server.server_close()


@pytest.fixture(scope="session")
def pictures(tmp_path_factory):
    return write_classes(tmp_path_factory.mktemp("pictures"), {"left": 60, "right <b>&": 60, "=top": 60})


@pytest.fixture(scope="session")
def trained(tmp_path_factory, pictures):
    """The folder of a small VMG network that has learned `pictures`."""
    out = tmp_path_factory.mktemp("trained") / "run"
    data = "data=folder", f"data.root={pictures}", "data.val_fraction=0.3", "data.batch_size=16"
    capsnets_cli(*data, "model=vmg", *SMALL_VMG, "trainer.max_epochs=20", f"out={out}")
    return out
