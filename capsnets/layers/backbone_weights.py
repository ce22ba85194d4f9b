"""Pretrained weights for a timm network: from its hub, once, or from a local file."""

import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any

from torch import Tensor, nn
from torch.nn.modules.module import register_module_module_registration_hook

from capsnets.layers.hub import HubNetwork

log = logging.getLogger(__name__)

PUBLISHED = "published"
RANDOM = "random"
# A repository's owner may replace its files, and the default's answers must not change with them.
_PINNED = {"timm/vit_small_patch14_dinov2.lvd142m": "4610ca143709d58a633b6397a74412c2c3842454"}


def read_weights(build: Callable[..., nn.Module], backbone: str | HubNetwork, weights: str) -> dict[str, Tensor]:
    """The state of the network that `build` makes. timm adapts it to that network's image size and cut."""
    if weights == PUBLISHED:
        if isinstance(backbone, str):
            return _from_hub(build, backbone)
        weights = str(backbone.weights_file())
    path = Path(weights).expanduser()
    if not path.is_file():
        raise ValueError(f"model.weights must be {PUBLISHED}, {RANDOM} or a file, and there is no file {path}.")

    # timm loads with strict=False and drops the keys that did not match, so they are collected by a hook.
    loads = []

    def watch(parent: nn.Module, *_: Any) -> None:
        parent.register_load_state_dict_post_hook(lambda module, keys: loads.append((module, keys)))

    with register_module_module_registration_hook(watch):
        network = _from_file(build, str(backbone), path)
    uncut, keys = loads[-1]  # the outermost module finishes last
    if mismatch := _mismatch(network, uncut, keys.missing_keys, keys.unexpected_keys):
        raise _wrong_file(path, str(backbone), mismatch)
    return network.state_dict()


def _mismatch(network: nn.Module, uncut: Any, missing: list[str], unexpected: list[str]) -> str | None:
    """Why a file does not fit. The classifier, and the layers that the cut removed, do not matter."""
    kept = set(network.state_dict(keep_vars=True).values())
    names = [name for name, tensor in uncut.state_dict(keep_vars=True).items() if tensor in kept]
    classifier = uncut.pretrained_cfg.get("classifier") or ()
    needed = [name for name in names if not name.startswith(classifier) and "num_batches_tracked" not in name]
    if absent := [name for name in needed if name in missing]:
        mismatch = f"it lacks {len(absent)} of the {len(needed)} tensors, such as {absent[0]}"
        for name in unexpected:
            if name.endswith(f".{absent[0]}"):
                return f"{mismatch}, which it calls {name}. Save it without the prefix {name.removesuffix(absent[0])!r}"
        return mismatch
    # A deeper network of the same family has every tensor of a shallower one.
    stages = tuple({f"{name.partition('.')[0]}." for name in needed})
    extra = [name for name in unexpected if name.startswith(stages) and name.endswith((".weight", ".gamma"))]
    return f"it has layers that this network lacks, such as {extra[0]}" if extra else None


def _wrong_file(path: Path, backbone: str, reason: str) -> ValueError:
    return ValueError(
        f"{path} does not hold timm's weights for {backbone}: {reason}. Give that model's model.safetensors, or name "
        "the file's network with model.backbone=. To start from a capsnets checkpoint, use init=."
    )


def _from_file(build: Callable[..., nn.Module], backbone: str, path: Path) -> nn.Module:
    try:
        return build(pretrained=True, pretrained_cfg_overlay={"file": str(path), "custom_load": False})
    except Exception:  # a wrong or broken file fails in many ways
        raise _wrong_file(path, backbone, "it cannot be read, or its tensors have other shapes") from None


def _from_hub(build: Callable[..., nn.Module], backbone: str) -> dict[str, Tensor]:
    import timm
    from huggingface_hub import try_to_load_from_cache

    published = timm.get_pretrained_cfg(backbone)
    if published is None or not published.has_weights:
        raise ValueError(f"timm has no weights for {backbone}. Give model.weights=FILE, or model.weights={RANDOM}.")
    repository = published.hf_hub_id
    if repository == "timm/":
        repository += f"{published.architecture}.{published.tag}"
    revision = _PINNED.get(repository or "", "main")
    cached = repository and try_to_load_from_cache(repository, "model.safetensors", None, revision)
    if isinstance(cached, str):  # asking the hub again would make a machine without a network wait
        return _from_file(build, backbone, Path(cached)).state_dict()
    address = f"https://huggingface.co/{repository}/resolve/{revision}/model.safetensors"
    pinned = {"hf_hub_id": f"{repository}@{revision}"} if repository in _PINNED else None
    log.info(f"Downloading the weights of {backbone}. They are kept for later runs.")
    try:
        return build(pretrained=True, pretrained_cfg_overlay=pinned).state_dict()
    except Exception as error:  # the network fails in many ways, and all have the same cure
        raise ValueError(
            f"Could not download the weights of {backbone} ({type(error).__name__}). On a machine with a network, "
            f"fetch {address if repository else published.url}, copy it here, and pass model.weights=FILE."
        ) from None
