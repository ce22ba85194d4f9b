"""Which settings each task reads, so that none is ignored in silence."""

from datamodules.settings import as_list
from experiments.config.schema import Config

_ALWAYS = "task", "out", "resume", "name", "logger", "experiment", "tuned", "ablation", "trainer.threads", "plugins"
_TRAINING = "seed", "backend", "as_published", "model", "recipe", "data", "trainer", "callbacks", "uncertainty"
_SCORING = "eval.by", "eval.order"
_TESTING = *_SCORING, "ood", "eval.ood_images"
_CHECKPOINT = "ckpt", "backend", "model.backend", "trainer=", "trainer.accelerator"
_PREDICTING = *_CHECKPOINT, "seed", "input", "uncertainty", "data"
_READS = {
    "train": (*_TRAINING, "metrics", *_TESTING, "init", "then"),
    "search": (*_TRAINING, "metrics", *_TESTING, "init", "then", "search"),
    "study": (*_TRAINING, "metrics", *_SCORING, "init", "study"),
    "inspect": ("data", "eval.order"),
    "eval": (*_PREDICTING, "ood", "eval"),
    "calibrate": (*_PREDICTING, "eval.class_map"),
    "predict": _PREDICTING,
    "explain": (*_PREDICTING, "explain"),
    "planted": (*_CHECKPOINT, "seed", "data", "planted", "explain.rule"),
    "export": _CHECKPOINT,
    "report": ("input", "runs_csv"),
    "benchmark": (*_TRAINING[:-1], "benchmark"),
    "dashboard": (),
}
_AFTER_TRAINING = {"eval": ("eval.robustness_images", "eval.compare"), "explain": ("explain",), "export": ()}
_OF_TRAINING_ALONE = "data.augment", "data.epochs", "data.batch_size", "data.class_weighting"
_FIXED_BY_CHECKPOINT = "data.image_size", "data.channels"
_OF_WANDB = tuple(f"logger.{name}" for name in ("mode", "project", "entity", "group", "tags", "checkpoints"))


def _is_under(key: str, groups: tuple[str, ...]) -> bool:
    """`group=` stands for the choice of a group alone, without its keys."""
    return any(key == group or key.startswith(f"{group}.") or f"{key}=" == group for group in groups)


def unused_settings(config: Config) -> list[str]:
    reads: tuple[str, ...] = (*_ALWAYS, *_READS[config.task])
    if "then" in reads:
        reads += tuple(key for task in as_list(config.then) for key in _AFTER_TRAINING[task])
    passed_over: tuple[str, ...] = () if config.logger.name == "wandb" else _OF_WANDB
    if config.task == "planted" and config.ckpt is None:
        reads += ("as_published", "model", "recipe")
        passed_over += ("data.augment", "data.epochs", "data.class_weighting", "recipe.imbalance")
    elif "ckpt" in reads:
        passed_over += (*_OF_TRAINING_ALONE, *_FIXED_BY_CHECKPOINT, "planted.steps")
    if config.task == "inspect":
        passed_over += _OF_TRAINING_ALONE
    if config.input is None:
        passed_over += ("eval.class_map",)
    if config.uncertainty.risk is None and "ckpt" not in reads:
        passed_over += ("uncertainty.risk_confidence",)
    if config.task == "study":
        reads += ("search",) * config.study.search
        passed_over += ("data.test_fraction", *(("study.folds", "study.repeats") if config.study.leave_out else ()))
    return sorted(key for key in config.given if not _is_under(key, reads) or _is_under(key, passed_over))
