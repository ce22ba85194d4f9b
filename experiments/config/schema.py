"""The command line's options, each with its default, its type and its line of help."""

import pkgutil
from collections.abc import Sequence
from dataclasses import replace
from typing import Annotated, Any, Literal, get_args

from pydantic import AfterValidator, BeforeValidator

from capsnets.checks import require_choice
from capsnets.training.recipe import Epochs, Monitor, Recipe
from capsnets.training.search_space import SearchOptions
from capsnets.uncertainty.options import CalibrationOptions
from datamodules.options import DataOptions
from datamodules.settings import Count, Flag, Name, Number, OneOrMore, Share, Whole, options, setting

Task = Literal[
    "train", "inspect", "eval", "predict", "explain", "planted", "study", "search", "calibrate",
    "report", "benchmark", "export", "dashboard",
]  # fmt: skip
Backend = Literal["auto", "reference", "numba", "triton"]
Names = OneOrMore[Name]
_INCIDENTAL = ("incidental",)
_TEXT = ("text",)
_PATHS = "text", "list"


def _among(choices: str, what: str) -> AfterValidator:
    """`choices` is `module:NAME`, since importing it would delay every message about a typing mistake."""

    def check(value: str) -> str:
        require_choice(what, value, pkgutil.resolve_name(choices))
        return value

    return AfterValidator(check)


def _from_pairs(value: Any) -> Any:
    is_pairs = isinstance(value, list) and all(isinstance(pair, list) and len(pair) == 2 for pair in value)
    return dict(value) if is_pairs else value


Methods = OneOrMore[Annotated[str, _among("capsnets.explain.methods:EVERY_METHOD", "Each of the methods")]]


@options()
class ModelSettings:
    name: str = setting("", "Choose it with model=; the default is vmg_pretrained for folders and volumes, else vmg")
    backend: Backend = setting("auto", "The same as backend", facts=_INCIDENTAL)
    region: str = setting("all", "What the model sees: all, or border or centre as controls for shortcuts")
    pooling: Literal["routing", "mean", "max", "attention"] | None = setting(
        None, "How a sample's frames are combined: attention, routing, mean or max"
    )
    options: dict[str, Any] = setting(dict, None, facts=["rest"])


@options("data.")
class DataSettings(DataOptions):
    epochs: Epochs | None = setting(None, "The length, unless the trainer's is set; auto fits it to the data set")


@options()
class TrainerSettings:
    max_epochs: Count | None = setting(None, "The length; schedules stretch to fit")
    max_steps: Count | Literal[-1] | None = setting(None, "The length in steps; with both, whichever ends first")
    accelerator: Literal["auto", "cpu", "gpu", "cuda", "mps"] = setting(
        "auto", "cpu, gpu, mps for Apple's GPU, or auto for a CUDA GPU if one works", facts=_INCIDENTAL
    )
    devices: Count = setting(1, "Processes on each machine, each with a batch of its own")
    num_nodes: Count = setting(1, "Machines, under torchrun or srun")
    precision: Literal["32-true", "bf16-mixed", "16-mixed", 32, "32"] = setting(
        "32-true", "32-true, bf16-mixed or 16-mixed"
    )
    compile: Flag = setting(False, "Compile the network, with CUDA graphs on a GPU", facts=_INCIDENTAL)
    gradient_clip_val: Number | None = setting(None, "The largest norm of a gradient", gt=0)
    accumulate_grad_batches: Count = setting(1, "Batches in a step of the optimiser")
    threads: Count | None = setting(None, "CPU threads; by default, jobs share the cores", facts=_INCIDENTAL)
    monitor: Monitor | None = setting(
        None, "What picks best.ckpt: validation accuracy, balanced_accuracy, auroc or nll; or last"
    )
    sparse_validation: Flag = setting(True, "Validate less than once an epoch where that would take most of the run")
    checkpoint_seconds: Number = setting(60.0, "Seconds between writes of last.ckpt", facts=_INCIDENTAL)
    others: dict[str, Any] = setting(dict, None, facts=["rest"])

    @property
    def processes(self) -> int:
        return self.devices * self.num_nodes


@options("logger.")
class LoggerSettings:
    name: Literal["wandb", "csv", "tensorboard"] = setting("csv", "Choose it with logger=")
    mode: Literal["auto", "online", "offline", "disabled"] = setting(
        "auto", "online, offline, disabled, or auto for W&B's own setting"
    )
    project: Name = setting("capsnets", "The W&B project")
    entity: Name | None = setting(None, "The W&B team or user")
    group: Name | None = setting(None, "The W&B group; the default is the sweep's folder name")
    tags: Names = setting(list, "W&B tags, beside the names of the model and the data set")
    images: Flag = setting(False, "Also log medical and your own images, and their paths")
    checkpoints: Flag = setting(False, "Upload best.ckpt as an artifact")


@options()
class EvalSettings:
    images: Count | None = setting(None, "Score at most this many test images")
    ood_images: Count | None = setting(2000, "At most this many of each data set in ood")
    # Earlier releases stored null for auto.
    robustness_images: Whole | Literal["auto"] | None = setting(
        0, "Images for a slow test under noise, blur and other distortions; auto is 500, or 100 on a backbone"
    )
    compare: Name | None = setting(None, "Another checkpoint, to draw beside this one", facts=_TEXT)
    by: Names = setting(list, "Columns that define subgroups, each with scores of its own")
    order: Names | None = setting(None, "The classes from lowest grade to highest; it makes them grades")
    class_map: Annotated[dict[Name, Name], BeforeValidator(_from_pairs)] | None = setting(
        None, "The model's names for the classes of input, as {theirs:ours}"
    )


@options()
class ExplainSettings:
    examples: Count | None = setting(None, "Images drawn: 6 test images, or up to 32 of input")
    images: Whole | None = setting(None, "Images for faithfulness: 500, 50 for a large model, none on a backbone")
    target: Name | None = setting(None, "The class to explain; the default is the predicted one")
    rule: Annotated[str, _among("capsnets.explain.relevance:EVERY_RULE", "explain.rule")] = setting(
        "weights", "How relevance is shared: weights, or without the stem's weights contribution, agreement or coupling"
    )
    methods: Methods = setting(
        ("relevance_path", "random", "edges", "intensity", "integrated_gradients", "grad_cam", "occlusion"),
        "The methods whose faithfulness is measured",
    )
    baseline: Literal["neighbours", "black", "blur"] = setting(
        "neighbours", "What a deleted pixel becomes: the mean of its neighbours, black or blur"
    )
    steps: Count = setting(16, "Steps of a deletion or insertion curve")
    patches: Count = setting(8, "Patches along each side, for the curves that remove whole patches", ge=2)


@options()
class PlantedSettings:
    steps: Count = setting(1000, "Training steps in which the model learns to see the lesions")
    images: Count | None = setting(None, "Scans that get every kind of lesion: 100, or 10 on a backbone")
    methods: Methods = setting(
        ("relevance_path", "integrated_gradients", "grad_cam", "occlusion", "edges"), "The methods that are compared"
    )
    split: Literal["test", "val"] = setting("test", "Where the scans come from: test, or val to choose a setting")
    radius: Share = setting(0.06, "A lesion's radius, as a share of the image's side", lt=0.25)
    contrast: Share = setting(0.3, "A lesion's contrast, as a share of the grey scale", lt=0.5)


@options()
class BenchmarkSettings:
    models: Names = setting(list, "The default is all, or the one named by model=")
    backends: OneOrMore[Literal["kernel", "reference", "compiled"]] = setting(
        ("kernel", "reference", "compiled"), "Compiling takes minutes, so only model= is compiled"
    )
    seconds: Number = setting(3.0, "How long each rate is measured", gt=0)


@options()
class StudySettings:
    models: Names = setting(list, "The models to compare, the main one first")
    folds: Count = setting(5, "Folds of the cross-validation", ge=2)
    repeats: Count = setting(1, "How often it is repeated, with other folds")
    leave_out: Name | None = setting(None, "A column, such as site, whose every value is a fold")
    final: Literal["ensemble", "refit"] = setting("ensemble", "best.ckpt: the ensemble of the folds, or a refit")
    search: Flag = setting(False, "Tune each model within each fold; any option under search turns this on")


@options()
class Config:
    task: Task = setting("train", ", ".join(get_args(Task)))
    seed: Whole = setting(0, "Decides weights, order and augmentation, and not the split", lt=2**32)
    out: Name = setting(".", "The run's folder", facts=_TEXT + _INCIDENTAL)
    ckpt: Names | None = setting(None, "A checkpoint; a list is an ensemble", facts=_PATHS)
    init: Name | None = setting(None, "A checkpoint whose weights training starts from", facts=_TEXT)
    input: Names | None = setting(None, "Images, a table of them, or runs", facts=_PATHS)
    plugins: Names = setting(
        list, "Python files or modules to import first, for your own model= and data=", facts=_PATHS + _INCIDENTAL
    )
    ood: Names | None = setting(None, "Unfamiliar images: data sets, folders, noise or excluded")
    resume: Name | None = setting(None, "A stopped run's folder", facts=_TEXT + _INCIDENTAL)
    runs_csv: Name | None = setting(None, "For report: a CSV that gains a row for each run", facts=_TEXT + _INCIDENTAL)
    then: OneOrMore[Literal["eval", "explain", "export"]] = setting(list, "eval, explain or export, after training")
    backend: Backend = setting("auto", "auto, reference, numba or triton", facts=_INCIDENTAL)
    name: Name | None = setting(None, "The experiment's name, for tags and runs.csv", facts=_INCIDENTAL)
    as_published: Flag = setting(
        False, "The VMG paper's routing rule and, for vmg, its network and loss", facts=_INCIDENTAL
    )
    model: ModelSettings = setting(ModelSettings, "The network")
    recipe: Recipe = setting(Recipe, "How it is trained; each model has its own values")
    data: DataSettings = setting(DataSettings, "The images, their split and their batches")
    trainer: TrainerSettings = setting(TrainerSettings, "Lightning's Trainer; add any other argument with a +")
    callbacks: dict[str, Any] | None = setting(dict, "Lightning callbacks, as in +callbacks.NAME._target_=CLASS")
    metrics: dict[str, Any] | None = setting(dict, "More validation scores, as in +metrics.NAME._target_=CLASS")
    logger: LoggerSettings = setting(LoggerSettings, "Where curves, scores and figures are logged", facts=_INCIDENTAL)
    uncertainty: CalibrationOptions = setting(CalibrationOptions, "Sampling and calibration")
    eval: EvalSettings = setting(EvalSettings, "Scoring")
    explain: ExplainSettings = setting(ExplainSettings, "Heat maps and their faithfulness")
    planted: PlantedSettings = setting(PlantedSettings, "Heat maps tested on planted lesions")
    study: StudySettings = setting(StudySettings, "Cross-validation")
    search: SearchOptions = setting(SearchOptions, "Tuning on validation images")
    benchmark: BenchmarkSettings = setting(BenchmarkSettings, "Speed and memory", facts=_INCIDENTAL)
    started_in: int | None = setting(None, None, facts=_INCIDENTAL)  # the format of a run that was upgraded
    # The keys and groups that the user or a preset chose. Only those take precedence over a checkpoint's.
    given: frozenset[str] = setting(frozenset(), None, facts=["unstored"])

    def __post_init__(self) -> None:
        if self.runs_csv and self.task != "report":
            raise ValueError("Only task=report writes runs_csv. Run it afterwards, with input= the runs' folder.")
        # Data of an earlier format keeps its classes, and there the order only adds a score.
        if self.eval.order and self.ckpt is None and self.started_in is None and not self.data.order:
            object.__setattr__(self, "data", replace(self.data, order=self.eval.order))

    @property
    def whole_recipe(self) -> Recipe:
        """With the parts that the command line keeps under `data` and `trainer`."""
        data = self.data
        return replace(
            self.recipe,
            image_size=data.image_size,
            augment=data.augment,
            epochs=data.epochs,
            monitor=self.trainer.monitor,
        )

    def require(self, key: str, example: str) -> Sequence[str]:
        if not (values := getattr(self, key)):
            raise ValueError(f"task={self.task} needs {key}=..., such as {key}={example}.")
        return values
