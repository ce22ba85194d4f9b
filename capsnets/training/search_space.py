"""What a search varies, and between which values."""

from typing import Any

from capsnets.checks import require_choice, require_count, require_number
from datamodules.settings import Count, Flag, flatten, options, setting

_KINDS = "log", "uniform", "int", "choice"
_OF_DATA = "augment", "batch_size", "image_size", "class_weighting", "epochs"
_FIXED = "name", "backend", "monitor", "devices", "num_nodes", "accelerator", "threads", "compile", "checkpoint_seconds"
_DRAWS = 2000  # enough to find the last untried setting among hundreds


@options("search.")
class SearchOptions:
    trials: Count = setting(20, "How many settings are tried")
    prune: Flag = setting(True, "Stop a trial that is worse than the median at its epoch")
    space: dict[str, Any] = setting(dict, "As in search.space.recipe.lr=[log,1e-4,1e-2]")


def _distribution(key: str, spec: Any) -> Any:
    from optuna import distributions

    name = f"search.space.{key}"
    if not isinstance(spec, list | tuple) or len(spec) < 3 or (spec[0] != "choice" and len(spec) != 3):
        raise ValueError(f"{name} must be [log,LOW,HIGH], [uniform,LOW,HIGH], [int,LOW,HIGH] or [choice,A,B,...].")
    kind, *values = spec
    require_choice(f"The first item of {name}", kind, _KINDS)
    if kind == "choice":  # by place, since Optuna stores no lists
        return distributions.CategoricalDistribution(range(len(values)))
    low, high = values
    require_number(f"The low end of {name}", low, **({"above": 0} if kind == "log" else {}))
    require_number(f"The high end of {name}", high, above=low)
    if kind != "int":
        return distributions.FloatDistribution(low, high, log=kind == "log")
    for end in values:
        require_count(f"Each end of {name}", end, least=0)
    return distributions.IntDistribution(low, high)


class SearchSpace:
    """With none given: the learning rate, to a factor of five either way, and the weight decay."""

    def __init__(self, options: SearchOptions, lr: float) -> None:
        self.options = options
        default_space = {
            "recipe.lr": ["log", lr / 5, lr * 5],
            "recipe.weight_decay": ["log", 0.001, 0.5],
        }
        self.specs = flatten(options.space) or default_space
        for key in self.specs:
            group, _, option = key.partition(".")
            is_open = group in ("model", "recipe", "trainer") or (group == "data" and option.split(".")[0] in _OF_DATA)
            if not is_open or option in _FIXED:
                raise ValueError(
                    f"{key} cannot be searched: trials must share their split and their score. Search options of the "
                    f"model, the recipe or the trainer, or data.{', data.'.join(_OF_DATA)}."
                )
        self.distributions = {key: _distribution(key, spec) for key, spec in self.specs.items()}

    def values(self, parameters: dict[str, Any]) -> dict[str, Any]:
        """The settings that a trial's parameters stand for. Three digits can be typed again."""
        chosen = {}
        for key, (kind, *choices) in self.specs.items():
            value = parameters[key]
            chosen[key] = choices[value] if kind == "choice" else value if kind == "int" else float(f"{value:.3g}")
        return chosen

    def untried(self, tried: list[dict[str, Any]], seed: int) -> dict[str, Any] | None:
        """Random parameters whose settings are not among `tried`, if there are any."""
        import optuna

        scratch = optuna.create_study(sampler=optuna.samplers.RandomSampler(seed))
        draws = (scratch.ask(self.distributions).params for _ in range(_DRAWS))
        return next((parameters for parameters in draws if self.values(parameters) not in tried), None)

    def ends(self) -> list[dict[str, Any]]:
        """Each setting at each of its extremes, for checking before the first trial."""
        return [{key: value} for key, (_, *values) in self.specs.items() for value in values]
