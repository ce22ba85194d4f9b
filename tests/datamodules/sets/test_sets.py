"""The named sets, in their publishers' layouts, and their downloads: from a local server and a stand-in kaggle."""

import gzip
import hashlib
import http.server
import os
import pickle
import shutil
import struct
import subprocess
import sys
import tarfile
import threading

import numpy as np
import pytest
import torchvision

from datamodules import DataOptions, ImageDataModule
from datamodules.sets.covid import PUBLISHED
from tests.helpers import write_classes


def load(name, root, **options):
    data = ImageDataModule(DataOptions(name=name, root=root, **options))
    assert data.split()
    return data


def sizes(data):
    return [data.subset(part).size for part in ("train", "val", "calibration", "test")]


def idx_files():
    rng, files = np.random.default_rng(0), {}
    for split, count in ("train", 240), ("t10k", 20):
        images, labels = rng.integers(256, size=(count, 28, 28), dtype=np.uint8), np.arange(count, dtype=np.uint8) % 10
        files[f"{split}-images-idx3-ubyte.gz"] = struct.pack(">4I", 0x803, *images.shape) + images.tobytes()
        files[f"{split}-labels-idx1-ubyte.gz"] = struct.pack(">2I", 0x801, count) + labels.tobytes()
    return {name: gzip.compress(content) for name, content in files.items()}


@pytest.fixture
def server(monkeypatch):
    class Handler(http.server.BaseHTTPRequestHandler):
        def do_HEAD(self):
            self.send_response(200)
            self.end_headers()

        def do_GET(self):
            self.do_HEAD()
            content = local.files[self.path[1:]]
            self.wfile.write(content[:50] if local.fault and "t10k" in self.path else content)
            if local.fault == "stall" and "t10k" in self.path:
                done.wait(20)

        def log_message(self, *_):
            pass

    local, done = http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler), threading.Event()
    local.files, local.fault, local.url = idx_files(), None, f"http://127.0.0.1:{local.server_port}/"
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    for origin in torchvision.datasets.MNIST, torchvision.datasets.FashionMNIST:
        monkeypatch.setattr(origin, "mirrors", [local.url])
        monkeypatch.setattr(origin, "resources", [(n, hashlib.md5(c).hexdigest()) for n, c in local.files.items()])
    threading.Thread(target=local.serve_forever, kwargs={"poll_interval": 0.01}, daemon=True).start()
    yield local
    done.set()
    local.shutdown()
    local.server_close()


@pytest.mark.parametrize("name", ["mnist", "fashion_mnist"])
def test_mnist_is_downloaded_once_and_split_as_55_to_5(server, tmp_path, name):
    assert sizes(load(name, tmp_path)) == [220, 10, 10, 20]
    assert sizes(load(name, tmp_path, download=False)) == [220, 10, 10, 20]


@pytest.mark.parametrize("fault", ["cut", "stall"])
def test_a_failed_download_says_where_files_go_and_leaves_nothing(server, tmp_path, fault):
    server.fault = fault
    with pytest.raises(ValueError, match=r"Could not download.*t10k-images.*MNIST/raw"):
        load("mnist", tmp_path, download_timeout=0.3)
    assert not list(tmp_path.rglob("*ubyte*"))


def test_mnist_is_checked_by_content(tmp_path):
    raw = tmp_path / "MNIST" / "raw"
    with pytest.raises(ValueError, match="download is false"):
        load("mnist", tmp_path, download=False)
    raw.mkdir(parents=True)
    for name, content in idx_files().items():
        (raw / name.removesuffix(".gz")).write_bytes(gzip.decompress(content))
    assert sizes(load("mnist", tmp_path, download=False))[0] == 220
    os.truncate(raw / "t10k-images-idx3-ubyte", 5000)
    with pytest.raises(ValueError, match="t10k-images-idx3-ubyte is damaged"):
        load("mnist", tmp_path, download=False)


def write_cifar(root, layout):
    folder = root / f"cifar-10-batches-{layout}"
    folder.mkdir(parents=True)
    rng, labels = np.random.default_rng(0), np.arange(40, dtype=np.uint8) % 10
    for name in [*(f"data_batch_{number}" for number in range(1, 6)), "test_batch"]:
        planes = rng.integers(256, size=(40, 3072), dtype=np.uint8)
        if layout == "bin":
            np.column_stack([labels, planes]).tofile(folder / f"{name}.bin")
        else:
            (folder / name).write_bytes(pickle.dumps({b"data": planes, b"labels": labels.tolist()}, protocol=2))
    return folder, planes


def test_cifar_is_the_same_in_both_layouts_and_downloaded(server, tmp_path, monkeypatch):
    write_cifar(tmp_path / "binary", "bin")
    folder, test_planes = write_cifar(tmp_path / "python", "py")
    with tarfile.open(tmp_path / "cifar.tar.gz", "w:gz") as archive:
        archive.add(folder, folder.name)
    server.files["cifar.tar.gz"] = (tmp_path / "cifar.tar.gz").read_bytes()
    monkeypatch.setattr(torchvision.datasets.CIFAR10, "url", f"{server.url}cifar.tar.gz")
    monkeypatch.setattr(torchvision.datasets.CIFAR10, "tgz_md5", hashlib.md5(server.files["cifar.tar.gz"]).hexdigest())
    sets = [load("cifar10", tmp_path / place) for place in ("binary", "python", "downloaded")]
    assert len({data.split().fingerprint for data in sets}) == 1
    assert sizes(sets[0]) == [180, 10, 10, 40]
    assert np.array_equal(sets[0].read().pictures.images[-40:].reshape(40, -1), test_planes)


def test_a_cifar_pickle_cannot_run_code(tmp_path):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    (write_cifar(tmp_path, "py")[0] / "test_batch").write_bytes(pickle.dumps(Trap()))
    with pytest.raises(ValueError, match="asks to run"):
        load("cifar10", tmp_path, download=False)
    assert not (tmp_path / "ran").exists()


def write_xrays(root, pattern):
    write_classes(root, {pattern.format(name): 50 for name in PUBLISHED})
    if pattern.endswith("images"):
        write_classes(root, {pattern.format(name).replace("images", "masks"): 5 for name in PUBLISHED}, seed=1)
    (root / "README.md.txt").write_text("x")
    return root


def test_xrays_split_alike_in_every_layout_zipped_or_not(tmp_path, caplog):
    prints = set()
    for index, pattern in enumerate(
        ["COVID-19_Radiography_Dataset/{}/images", "COVID-19_Radiography_Dataset/{}", "{}/images"]
    ):
        root = write_xrays(tmp_path / f"plain{index}", pattern)
        shutil.make_archive(tmp_path / f"zipped{index}" / "archive", "zip", root)
        for place in root, tmp_path / f"zipped{index}":
            data = load("covid", place, download=False)
            assert sizes(data) == [141, 9, 10, 40]
            prints.add(data.split().fingerprint)
    assert len(prints) == 1
    assert "not the published class counts (COVID 50 of 3,616" in caplog.text


def test_the_real_kaggle_has_all_that_it_imports(tmp_path):
    """It logs in when it is imported, so it gets no connections and no credentials."""
    code = "import socket; socket.socket.connect = socket.getaddrinfo = None; import kaggle.cli"
    ended = subprocess.run([sys.executable, "-c", code], env={"HOME": str(tmp_path)}, capture_output=True, text=True)
    assert ended.returncode == 0, ended.stderr


@pytest.fixture
def kaggle(tmp_path, monkeypatch):
    """Puts a stand-in on the PATH that has `whole`, the archive's bytes, and `target`, where they should go."""
    archive = shutil.make_archive(tmp_path / "served", "zip", write_xrays(tmp_path / "source", "{}/images"))

    def install(behaviour):
        command = tmp_path / "bin" / "kaggle"
        command.parent.mkdir(exist_ok=True)
        command.write_text(
            f"#!{sys.executable}\nimport pathlib, sys, time\n"
            "assert sys.argv[1:6] == ['datasets', 'download', '-d', 'someone/xrays', '-p']\n"
            f"whole, target = open({archive!r}, 'rb').read(), pathlib.Path(sys.argv[6], 'xrays.zip')\n{behaviour}\n"
        )
        command.chmod(0o755)
        monkeypatch.setenv("PATH", str(command.parent), prepend=os.pathsep)

    return install


@pytest.mark.parametrize(
    ("behaviour", "said"),
    [
        ("sys.exit(1)", "may need a login"),
        ("target.write_bytes(whole[:999])", "cut short"),
        ("target.write_bytes(whole[:999]); time.sleep(60)", "sent nothing"),
    ],
)
def test_kaggle_fails_cleanly_and_then_succeeds(kaggle, tmp_path, behaviour, said):
    kaggle(behaviour)
    with pytest.raises(ValueError, match=f"{said}.*kaggle.com/datasets/someone/xrays"):
        load(
            "covid",
            tmp_path / "data",
            kaggle_dataset="someone/xrays",
            download_timeout=1 if "sleep" in behaviour else 60,
        )
    assert not list((tmp_path / "data").rglob("*.zip"))
    kaggle("target.write_bytes(whole)")
    assert sum(sizes(load("covid", tmp_path / "data", kaggle_dataset="someone/xrays"))) == 200
