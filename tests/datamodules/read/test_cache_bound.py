"""The cache stays within data.cache_gb."""

import os

from datamodules import DataOptions
from datamodules.read.cache import cache_entry
from datamodules.read.cache_bound import lease


def opened(cache, name, size=1000):
    """Opens an entry of a cache that holds 2,500 bytes, a minute after all that happened before."""
    for path in cache.iterdir():
        os.utime(path, (path.stat().st_mtime - 60,) * 2)

    def build(folder):
        (folder / "content").write_bytes(bytes(size))

    with cache_entry(DataOptions(cache_dir=cache, cache_gb=2.5e-6), [name], "", build, os.path.isdir) as folder:
        return folder


def test_the_entry_that_was_used_longest_ago_goes_and_other_files_stay(tmp_path):
    (tmp_path / "features").mkdir()
    foreign = [tmp_path / "DataFrame-0123.csv", tmp_path / "features" / "mine.npz"]
    for file in foreign:
        file.write_bytes(bytes(5000))
    folders = {}
    for name in "abac":
        folders[name] = opened(tmp_path, name)
        lease.cache_clear()  # The job ends.
    assert [name for name, folder in folders.items() if folder.exists()] == ["a", "c"]
    assert all(file.exists() for file in foreign)


def test_an_entry_stays_while_a_job_uses_it_however_large(tmp_path):
    large = opened(tmp_path, "large", size=9000)
    opened(tmp_path, "a")
    assert large.exists()
    lease.cache_clear()
    opened(tmp_path, "b")
    assert not large.exists()
