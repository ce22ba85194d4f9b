"""The cache of a frozen backbone's features."""

import copy
import os
from types import SimpleNamespace

import pytest
import torch
from lightning import Callback

import capsnets
from capsnets.layers.backbone import Backbone
from capsnets.training.features import FeatureCache, _memory_of, _overflow_of, cached_features
from capsnets.training.recipe import Recipe
from datamodules import DataOptions
from datamodules.columns import FITTED
from tests.capsnets.models.test_models import small
from tests.capsnets.models.test_pretrained import QUIET, digits, weights_file


@pytest.fixture
def computed(monkeypatch):
    """The size of each batch that any backbone has run on."""
    sizes, compute = [], Backbone.compute
    monkeypatch.setattr(Backbone, "compute", lambda own, x, *more: sizes.append(len(x)) or compute(own, x, *more))
    return sizes


@pytest.fixture
def options(tmp_path):
    return DataOptions(cache_dir=tmp_path)


def frozen(**options):
    return small("pretrained", frozen="all", **options).eval()


def pictures(count):
    return torch.randint(256, (count, 1, 32, 32)) / 255


def test_each_image_is_computed_once_for_all_models_seeds_and_splits(tmp_path, computed):
    file = str(weights_file(tmp_path)[1])
    data = digits(cache_dir=tmp_path / "cache")
    capsnets.fit(small("vmg_pretrained", weights=file), data, max_epochs=2, **QUIET)
    assert sum(computed) == len(data.split().leads_in(*FITTED, "test")) + 2 * 64  # with two views of each in training
    computed.clear()
    halved = digits(cache_dir=tmp_path / "cache", calibration_fraction=0.25)
    capsnets.fit(small("pretrained", weights=file), halved, max_epochs=2, seed=1, **QUIET)
    assert not computed


def test_a_fit_ends_alike_with_the_cache_and_without_it(tmp_path, monkeypatch, computed):
    def fit():
        torch.manual_seed(0)
        predictor = capsnets.fit(small("vmg_pretrained", frozen="all"), data, recipe=recipe, max_epochs=2, **QUIET)
        return predictor(data.subset("test").take(slice(8))[0])

    def uncached(_, model, batch, views):
        return list(model.encode(batch.read(batch.ids)).permute(0, 2, 3, 1))

    data, recipe = digits(cache_dir=tmp_path), Recipe.for_model("vmg_pretrained", views=0)
    cached, once = fit(), sum(computed)
    monkeypatch.setattr("capsnets.training.features._keys", lambda _: None)
    monkeypatch.setattr(FeatureCache, "_of_filled", uncached)
    expected = fit()
    assert sum(computed) >= 2 * once + 2 * 64
    torch.testing.assert_close(cached.probabilities, expected.probabilities, atol=0.01, rtol=0)
    torch.testing.assert_close(cached.ood_scores["density"], expected.ood_scores["density"], atol=0.05, rtol=0)


def test_a_batch_that_a_callback_alters_is_trained_on_as_altered(tmp_path, computed):
    class Darken(Callback):
        def on_train_batch_start(self, trainer, module, batch, index):
            batch[0].mul_(0.37)

    data = digits(cache_dir=tmp_path)
    capsnets.fit(frozen(), data, recipe=Recipe(), max_steps=2, callbacks=[Darken()], **QUIET)
    assert sum(computed) == len(data.split().leads_in(*FITTED, "test")) + 2 * 32


def test_other_weights_settings_and_pixels_get_their_own_features(options):
    model, images = frozen(), pictures(3)
    with FeatureCache(model.stem, options):
        model.encode(images)
        changed = copy.deepcopy(model)
        assert changed.stem.lookup is None
        for altered in images + 1e-3, images + 1:
            assert torch.equal(model.encode(altered), model.stem.compute(altered))
        assert model.encode(images.clone().requires_grad_()).grad_fn is not None
    mirrored = copy.deepcopy(model)
    mirrored.stem.mirror = True
    next(changed.stem.parameters()).neg_()
    for other in changed, mirrored:
        with FeatureCache(other.stem, options):
            torch.testing.assert_close(other.encode(images), other.stem.compute(images), atol=5e-3, rtol=0)
            assert not torch.allclose(other.encode(images), model.encode(images), atol=0.05)


def test_features_are_cached_in_full_precision_under_autocast(options):
    model, images = frozen(), pictures(3)
    with FeatureCache(model.stem, options), torch.autocast("cpu", torch.bfloat16):
        cached = model.encode(images)
    torch.testing.assert_close(cached, model.encode(images), atol=0, rtol=0)


def test_a_damaged_file_is_computed_again_and_memory_is_bounded(options, computed, monkeypatch):
    model, images = frozen(), pictures(4)
    with FeatureCache(model.stem, options):
        expected = model.encode(images)
    monkeypatch.setattr("capsnets.training.features._MOST_BYTES_IN_MEMORY", expected[0].half().nbytes)
    _memory_of.cache_clear()
    cache = FeatureCache(model.stem, options)
    cut, altered, *_ = cache.folder.rglob("*.npz")
    cut.write_bytes(cut.read_bytes()[:100])
    altered.write_bytes(altered.read_bytes()[:300] + b"damage" + altered.read_bytes()[306:])
    with cache:
        for _ in range(2):
            torch.testing.assert_close(model.encode(images), expected, atol=5e-3, rtol=0)
    assert computed == [4, 2]
    assert len(cache._in_memory) == 1


def test_a_full_disk_costs_only_time(options, monkeypatch, caplog):
    monkeypatch.setattr("shutil.disk_usage", lambda _: SimpleNamespace(free=0))
    model, images = frozen(), pictures(2)
    with (cache := FeatureCache(model.stem, options)):
        assert torch.equal(model.encode(images), model.stem.compute(images))
    assert not list(cache.folder.rglob("*.npz"))
    assert caplog.text.count("nearly full") == 1


def test_a_fine_tuned_backbone_adds_nothing_to_the_cache(tmp_path):
    model, data = small("pretrained", weights=str(weights_file(tmp_path)[1])), digits(cache_dir=tmp_path)
    capsnets.fit(model, data, recipe=Recipe(finetune=0.5), max_epochs=2, **QUIET).save(tmp_path / "model.ckpt")
    loaded = capsnets.load(tmp_path / "model.ckpt")
    with cached_features([loaded], data.options):
        assert loaded.stem.lookup is None
    assert len(list((tmp_path / "features").iterdir())) == 1


def stored(cache):
    return set(cache.folder.rglob("*.npz"))


def room_for(count, model, folder):
    """Options whose cache holds this many features of the model."""
    with (cache := FeatureCache(model.stem, DataOptions(cache_dir=folder / "probe"))):
        model.encode(pictures(1))
    return DataOptions(cache_dir=folder / "cache", cache_gb=(count + 0.5) * stored(cache).pop().stat().st_size / 1e9)


def in_a_later_run(model, options, images):
    for file in options.cache_dir.rglob("*.npz"):
        os.utime(file, (file.stat().st_mtime - 60,) * 2)
    _memory_of.cache_clear()
    _overflow_of.cache_clear()
    with (cache := FeatureCache(model.stem, options)):
        model.encode(images)
    return cache


def test_the_features_that_were_used_longest_ago_make_room(tmp_path, computed):
    model, (first, second, third) = frozen(), pictures(6).split(2)
    options = room_for(4, model, tmp_path)
    for images in first, second, first, third:
        cache = in_a_later_run(model, options, images)
    assert len(stored(cache)) == 4
    computed.clear()
    in_a_later_run(model, options, torch.cat([first, third]))
    assert not computed


def test_a_set_larger_than_the_cache_is_computed_once_a_run_and_keeps_its_share(
    tmp_path, computed, monkeypatch, caplog
):
    monkeypatch.setattr("capsnets.training.features._MOST_BYTES_IN_MEMORY", 0)
    model, images = frozen(), pictures(7)
    options, expected = room_for(4, model, tmp_path), model.encode(images)
    computed.clear()
    with (cache := in_a_later_run(model, options, images)):
        assert torch.equal(model.encode(images), expected)
    kept = stored(cache)
    assert (computed, len(kept), caplog.text.count("Raise data.cache_gb")) == ([7], 4, 1)
    assert stored(in_a_later_run(model, options, images.flip(0))) == kept
    assert computed == [7, 3]
