"""DDP over processes that are running already."""

import copy
from datetime import timedelta
from typing import Any

from lightning.pytorch.strategies import DDPStrategy

from capsnets.layers.matrix import RoutedCapsules
from capsnets.training.module import ClassifierModule
from capsnets.training.processes import count_devices
from capsnets.training.seeding import seeded
from datamodules.load.subset import Subset

_PLAIN_DDP = "auto", "ddp", "ddp_spawn", "ddp_fork", "ddp_notebook"  # They differ only in how processes are started.


class _JoinedDDP(DDPStrategy):
    def _configure_launcher(self) -> None:
        """It has nothing to launch, and Lightning would refuse its own launcher in a notebook."""


def has_idle_parameters(module: ClassifierModule, train: Subset) -> bool:
    """DDP must be told if the loss leaves some without a gradient. A copy is tried, on the CPU and with no kernel."""
    if module.recipe.finetuned_share(module.model, train.size):
        return True
    model = copy.deepcopy(module.model).cpu()
    for layer in model.modules():
        if isinstance(layer, RoutedCapsules):
            layer.backend = "reference"
    with seeded(0):
        ClassifierModule(model, module.recipe, train_size=1).train().loss(train.take(slice(2)), 0.5)[0].backward()
    return any(parameter.requires_grad and parameter.grad is None for parameter in model.parameters())


def with_strategy(settings: dict[str, Any], module: ClassifierModule, data: Any) -> dict[str, Any]:
    """Returns the Trainer's arguments, with our DDP for several processes unless they name another strategy."""
    if (
        count_devices(settings) * settings.get("num_nodes", 1) == 1
        or settings.get("strategy", "auto") not in _PLAIN_DDP
    ):
        return settings
    has_idle = has_idle_parameters(module, data.subset("train"))
    return settings | {"strategy": _JoinedDDP(find_unused_parameters=has_idle, timeout=timedelta(minutes=10))}
