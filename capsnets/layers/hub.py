"""Networks in timm's format on the Hugging Face hub, named as hf-hub:OWNER/NAME or hf-hub:OWNER/NAME@REVISION."""

import json
import logging
import re
from pathlib import Path
from typing import Any, NamedTuple

log = logging.getLogger(__name__)

PREFIX = "hf-hub:"
_NAME = re.compile(rf"{PREFIX}(?P<repository>[\w.-]+/[\w.-]+)(@(?P<revision>[\w./-]+))?")
_WEIGHT_FILES = "model.safetensors", "pytorch_model.bin"
_OF_THE_INPUT = "mean", "std", "input_size", "fixed_input_size", "first_conv", "classifier", "num_classes"
# These arguments of timm name files or downloads, and not the network.
_SOURCES = "pretrained", "checkpoint", "cache_dir"


class HubNetwork(NamedTuple):
    """All that builds a hub's network without the hub. A checkpoint stores it."""

    name: str  # as the user gave it
    repository: str
    commit: str
    config: str  # the repository's config.json

    def __str__(self) -> str:
        return self.name

    def for_timm(self) -> dict[str, Any]:
        """Returns the arguments of `timm.create_model`. They can fetch nothing, whoever wrote the config."""
        import timm

        try:
            config = json.loads(self.config)
            architecture, arguments = config["architecture"], dict(config.get("model_args") or {})
            published = config.get("pretrained_cfg", config) | config
        except (ValueError, KeyError, TypeError):
            raise ValueError(
                f"{self} is not in timm's format: its config.json names no architecture. Choose a repository whose "
                "library is timm."
            ) from None
        if architecture not in timm.list_models():
            raise ValueError(f"{self} needs the architecture {architecture!r}, which timm lacks. Upgrade timm.")
        if sources := [key for key in arguments if key.startswith(_SOURCES)]:
            raise ValueError(f"The config.json of {self} sets {sources[0]}, which is not allowed. Choose another.")
        if arguments.get("in_chans", 3) != 3:
            raise ValueError(f"{self} does not take RGB images. Choose a model.backbone with three channels.")
        kept = {key: published[key] for key in _OF_THE_INPUT if key in published}
        return arguments | {"model_name": architecture, "pretrained_cfg": kept}

    def weights_file(self) -> Path:
        return _fetch(self.name, self.repository, self.commit, *_WEIGHT_FILES)


def _fetch(name: str, repository: str, revision: str | None, *files: str) -> Path:
    """Returns the first of the files that the repository has."""
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    for file in files:  # Asking the hub again would make a machine without a network wait.
        if isinstance(cached := try_to_load_from_cache(repository, file, None, revision), str):
            return Path(cached)
    log.info(f"Downloading {files[0]} of {name}. It is kept for later runs.")
    causes = []
    for file in files:
        try:
            return Path(hf_hub_download(repository, file, revision=revision))
        except Exception as error:  # The network fails in many ways, and all have the same cure.
            causes.append(type(error).__name__)
    raise ValueError(
        f"Could not download {files[0]} of {name} ({causes[0]}). Check the name and the network. For a gated or "
        "private model, run `hf auth login` first."
    )


def find_on_hub(name: str) -> HubNetwork:
    if not (parts := _NAME.fullmatch(name)):
        raise ValueError(f"Write model.backbone as {PREFIX}OWNER/NAME or {PREFIX}OWNER/NAME@REVISION, not {name!r}.")
    config = _fetch(name, parts["repository"], parts["revision"], "config.json")
    # The hub's cache names each snapshot's folder for its commit.
    return HubNetwork(name, parts["repository"], config.parent.name, config.read_text(encoding="utf-8"))
