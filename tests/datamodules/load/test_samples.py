"""Samples of several frames, and covariates."""

import copy
import json
import shutil
import signal

import numpy as np
import onnxruntime
import pandas as pd
import pytest
import torch
from lightning import Callback
from PIL import Image

import capsnets
from capsnets.formats.onnx import shared_schema, to_onnx
from capsnets.layers.attention import Attention
from capsnets.layers.pooling import POOLINGS
from capsnets.samples import MOST_FRAMES_LEARNED, frames_to_learn, sample_logits
from capsnets.training.spec import Choices, FitSpec
from datamodules import DataOptions, ImageDataModule
from datamodules.discover.covariates import encode_covariates
from datamodules.load.batch import Batch
from tests.helpers import SMALL_VMG, capsnets_cli, patch_picture, read_csv, read_json, refusal, small_options

CNN = "model=cnn", "model.widths=[8,8,8,16]", "data.batch_size=8"


def write_exams(root, count=90, seed=0):
    """An ill patient has the square in one of two to four views. Age hints at the label, and some ages are missing."""
    rng, rows = np.random.default_rng(seed), []
    root.mkdir(parents=True, exist_ok=True)
    for exam in range(count):
        is_ill, views = exam % 2, rng.integers(2, 5)
        facts = {"label": ["well", "ill"][is_ill], "exam": f"e{seed}x{exam}", "sex": rng.choice(["f", "m"])}
        facts["age"] = "" if exam % 11 == 0 else round(rng.normal(50 + 12 * is_ill, 8))
        for view in range(views):
            has_square = is_ill and view == exam % views
            pixels = patch_picture(rng, 0) if has_square else rng.integers(20, 90, (40, 40), dtype=np.uint8)
            Image.fromarray(pixels).save(root / (name := f"{rng.bytes(6).hex()}{'-square' * int(has_square)}.png"))
            rows.append({"file": name, **facts})
    pd.DataFrame(rows).to_csv(root / "labels.csv", index=False)
    return root


@pytest.fixture(scope="module")
def exams(tmp_path_factory):
    return write_exams(tmp_path_factory.mktemp("exams") / "data")


def data_of(root):
    return "data=folder", f"data.root={root}", "data.sample=exam"


@pytest.fixture(scope="module")
def run(exams):
    more = "data.covariates=[age,sex]", "trainer.max_steps=80", "then=[eval,explain,export]", "eval.robustness_images=6"
    explain = "explain.images=2", "explain.examples=1", "explain.methods=[random]"
    capsnets_cli(*data_of(exams), *CNN, *more, *explain, f"out={exams.parent}/run")
    return exams.parent / "run"


@pytest.mark.parametrize("pooling", POOLINGS)
def test_padding_batch_mates_and_order_change_no_answer(pooling):
    model = capsnets.create_model("vmg", 1, 3, pooling=pooling, **small_options("vmg"))
    for parameter in model.sample_head.parameters():
        parameter.data += torch.randn_like(parameter)
    predictor = capsnets.Predictor(model, samples=2)
    frames, few, many = (np.random.default_rng(n).integers(256, size=(n, 1, 32, 32), dtype=np.uint8) for n in (3, 1, 7))
    alone = predictor.draw(Batch.of_frames([frames], {}))
    among = predictor.draw(Batch.of_frames([few, frames[::-1], many], {}))
    torch.testing.assert_close(among.logits[:, 1:2], alone.logits, atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(among.shares[1:4].flip(0), alone.shares, atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(among.features[0][1:2], alone.features[0], atol=1e-4, rtol=1e-4)


def test_a_large_sample_is_run_in_chunks_and_learned_from_its_heaviest_frames(monkeypatch):
    model = capsnets.create_model("cnn", 1, 2, pooling="max", **small_options("cnn")).eval()
    batch = Batch.of_frames([np.random.default_rng(0).integers(256, size=(600, 1, 32, 32), dtype=np.uint8)], {})
    sizes = []
    model.stem.register_forward_hook(lambda _, inputs, __: sizes.append(len(inputs[0])))
    logits = capsnets.Predictor(model).draw(batch, sample=False).logits[0]
    assert sum(sizes) == 600 > max(sizes)
    kept = frames_to_learn(model, batch, lambda chunk: model.run(chunk.pixels))
    assert kept.counts == [MOST_FRAMES_LEARNED]
    torch.testing.assert_close(sample_logits(model.eval(), kept), logits)


def test_a_run_answers_for_samples_and_names_the_deciding_frame(run):
    splits, predictions, frames = (pd.read_csv(run / f"{name}.csv") for name in ("splits", "predictions", "frames"))
    assert (splits.groupby("sample")["split"].nunique() == 1).all()
    assert sorted(predictions["sample"]) == sorted(set(splits["sample"][splits["split"] == "test"]))
    assert sorted(frames["path"]) == sorted(splits["path"][splits["split"] == "test"])
    assert read_json(run / "metrics.json")["test/macro_auroc"] > 0.95
    ill = frames[frames["sample"].isin(predictions["sample"][predictions["label"] == "ill"])]
    assert ill.loc[ill.groupby("sample")["share_ill"].idxmax(), "path"].str.contains("square").all()
    assert "has the largest share" in (run / "report.html").read_text()


def test_predict_joins_files_as_training_did_and_keeps_the_table(run, exams, tmp_path):
    predictor = capsnets.Predictor.load(run / "checkpoints/best.ckpt")
    table = pd.read_csv(exams / "labels.csv").drop(columns="label").sample(frac=1, random_state=0)
    answers = predictor.predict(table.assign(file=[exams / name for name in table["file"]])).set_index("sample")
    tested = pd.read_csv(run / "predictions.csv").set_index("sample")
    assert len(answers) == 90
    np.testing.assert_allclose(answers.loc[tested.index, "p_ill"], tested["p_ill"], atol=1e-5)
    assert (answers.loc[tested.index, "sex"] == tested["sex"]).all()
    explanation = predictor.explain(
        table[table["exam"] == "e0x1"].assign(file=lambda rows: [exams / name for name in rows["file"]]), "ill"
    )
    assert "square" in explanation.predictions["path"][0]

    for name in table["file"][:3]:
        shutil.copy(exams / name, tmp_path)
    with pytest.raises(ValueError, match="not clear which files belong together"):
        predictor.predict(tmp_path)
    with pytest.raises(ValueError, match="covariate 'age'"):
        predictor.predict(tmp_path / table["file"].iloc[0])


def test_the_onnx_graph_takes_one_samples_frames_and_covariates(run, exams):
    predictor = capsnets.Predictor.load(run / "checkpoints/best.ckpt")
    session = onnxruntime.InferenceSession(run / "predictor.onnx")
    facts = json.loads(session.get_modelmeta().custom_metadata_map["input"])
    assert facts["covariates"] == {"age": None, "sex": ["f", "m"]}
    batch = Batch.of_frames(
        [np.random.default_rng(0).integers(20, 90, (5, 1, 32, 32), dtype=np.uint8)], {"age": [""], "sex": ["M"]}
    )
    given = {"images": batch.pixels.numpy(), "covariates": np.array([[np.nan, 1]], np.float32)}
    np.testing.assert_allclose(
        session.run(["paper_probabilities"], given)[0], predictor(batch).paper.probabilities, atol=1e-4
    )


def test_members_with_other_categories_share_one_graph():
    models = [
        capsnets.create_model("cnn", 1, 2, covariates={"site": sites}, **small_options("cnn")).eval()
        for sites in (["a", "c"], ["b", "c"])
    ]
    for model in models:
        torch.nn.init.normal_(model.sample_head.covariates.linear.weight)
    cells = {"site": ["a", "b", "c", "d"]}
    batch = Batch.of_frames(list(np.zeros((4, 1, 1, 32, 32), np.uint8)), cells)
    given = {
        "images": batch.pixels.numpy(),
        "covariates": encode_covariates(shared_schema(models), cells).numpy(),
    }
    logits = torch.from_numpy(onnxruntime.InferenceSession(to_onnx(models)).run(None, given)[0])
    expected = torch.stack([sample_logits(model, batch).softmax(1) for model in models]).mean(0)
    torch.testing.assert_close(logits.softmax(1), expected, atol=1e-5, rtol=1e-4)


def test_covariates_are_encoded_on_training_rows_only(run):
    splits = pd.read_csv(run / "splits.csv").drop_duplicates("sample")
    terms = capsnets.load(run / "checkpoints/best.ckpt").sample_head.covariates
    assert float(terms.centre[0]) == pytest.approx(splits["age"][splits["split"] == "train"].mean())


def test_a_study_adds_the_covariates_alone(exams, tmp_path):
    settings = "data.covariates=[age]", "study.folds=2", "trainer.max_steps=40"
    capsnets_cli("task=study", *data_of(exams), *CNN, *settings, f"out={tmp_path}")
    metrics = read_json(tmp_path / "metrics.json")
    assert 0.7 < metrics["models/covariates/test/macro_auroc"] < metrics["test/macro_auroc"]
    assert "difference/cnn/covariates/macro_auroc_p" in metrics
    assert len(read_csv(tmp_path / "predictions.csv")) == 2 * 90
    assert {row["model"] for row in read_csv(tmp_path / "frames.csv")} == {"cnn"}
    assert "logistic regression on age alone" in (tmp_path / "methods.txt").read_text()
    assert len(capsnets.Predictor.load(tmp_path / "checkpoints/best.ckpt").predict(exams)) == 90


def test_python_cross_validates_samples_with_covariates(exams):
    data = ImageDataModule(DataOptions(sample="exam", covariates=["age"]), data=exams)
    study = capsnets.cross_validate("cnn", data, folds=2, max_steps=2, pooling="mean")
    assert study.metrics["test/images"] == 90
    assert list(study.pooled) == ["cnn", "covariates"]
    assert study.predictor.models[0].spec["pooling"] == "mean"
    assert study.frames.groupby(["model", "sample"])["share"].sum().to_numpy() == pytest.approx(1, abs=1e-5)


def test_a_stopped_run_of_samples_ends_as_it_would_have(exams, tmp_path):
    command = *data_of(exams), "model=vmg", *SMALL_VMG, "model.pooling=routing", "trainer.max_steps=6"
    capsnets_cli(*command, f"out={tmp_path}/whole")
    with pytest.raises(SystemExit):
        capsnets_cli(
            *command, "+callbacks.stop._target_=tests.datamodules.load.test_samples.StopOnce", f"out={tmp_path}/stopped"
        )
    capsnets_cli(f"resume={tmp_path}/stopped")
    whole, resumed = (
        torch.load(tmp_path / name / "checkpoints/last.ckpt")["state_dict"] for name in ("whole", "stopped")
    )
    torch.testing.assert_close(resumed, whole, atol=0, rtol=0)


class StopOnce(Callback):
    def on_train_batch_end(self, trainer, *_):
        if trainer.global_step == 3:
            signal.raise_signal(signal.SIGTERM)


def test_another_site_is_scored_and_calibrated_by_sample(run, tmp_path):
    site, ckpt = write_exams(tmp_path / "site", 30, seed=1), f"ckpt={run}/checkpoints/best.ckpt"
    capsnets_cli("task=calibrate", ckpt, f"input={site}", f"out={tmp_path}/calibrated")
    halves = pd.read_csv(tmp_path / "calibrated/splits.csv").groupby("sample")["split"].unique().map(tuple)
    assert set(halves) == {("val",), ("calibration",)}
    calibrated = f"ckpt={tmp_path}/calibrated/checkpoints/best.ckpt"
    assert "fitted on all of these" in refusal("task=eval", calibrated, f"input={site}", f"out={tmp_path}/again")


@pytest.mark.parametrize(("frames", "contrast"), [(4, None), (9, 0.9)])
def test_cells_are_set_against_their_frame_only_among_many_frames(frames, contrast):
    clips = np.random.default_rng(0).integers(256, size=(12, frames, 32, 32), dtype=np.uint8)
    data = ImageDataModule(DataOptions(planes=1), data=(clips, np.arange(12) % 2))
    choices = Choices(model={"name": "vmg_pretrained"}, recipe=capsnets.Recipe())
    assert FitSpec.resolve(choices, data.split()).model_options.get("contrast") == contrast


def test_contrast_hides_most_of_what_a_whole_frame_shares():
    layer, cells = Attention(6, 5, 2, False, contrast=0.9).eval(), torch.randn(2, 6, 4, 4)
    plain = copy.deepcopy(layer)
    plain.contrast = 0.0
    torch.testing.assert_close(layer(cells), plain(cells - 0.9 * cells.mean((2, 3), keepdim=True)))


def test_a_runs_split_serves_for_single_files_too(run, exams):
    joined, apart = (
        ImageDataModule(DataOptions(csv=str(run / "splits.csv"), sample=sample), data=exams)
        for sample in (None, "none")
    )
    assert joined.read().has_frames
    assert not apart.read().has_frames
    assert apart.subset("test").size == joined.subset("test").mean_frames * joined.subset("test").size


def test_inspect_counts_samples(exams, tmp_path):
    capsnets_cli("task=inspect", *data_of(exams), f"out={tmp_path}")
    assert read_json(tmp_path / "metrics.json")["data/samples"] == 90
    assert "frames of one sample" in (tmp_path / "report.html").read_text()


@pytest.mark.parametrize(
    ("overrides", "cause"),
    [
        (["data.sample=visit"], "no column 'visit'"),
        (["data.sample=sex"], "different labels"),
        (["model.pooling=max"], "for samples of several frames"),
        (["data.sample=exam", "model.pooling=routing"], "no capsules to route"),
        (["data.covariates=[weight]"], "'weight' is the title of no single column"),
    ],
)
def test_wrong_settings_are_refused(overrides, cause, exams, tmp_path):
    assert cause in refusal("data=folder", f"data.root={exams}", *CNN, *overrides, f"out={tmp_path}/run")
    assert not (tmp_path / "run").exists()
