defaults:
  - _self_
  - data: digits
  - model: vmg
  - trainer: default
  - logger: wandb
  - optional tuned: null
  - ablation: null
  - experiment: null
  - override hydra/job_logging: none
  - override hydra/hydra_logging: none

task: train # train, eval, predict, explain, report, benchmark, export or dashboard
seed: 0
out: outputs/${now:%Y-%m-%d/%H-%M-%S-%f}
ckpt: null # a checkpoint; for eval and predict, a list of them is an ensemble
input: null
ood: null # data sets, folders, `noise`, or `excluded` for data.exclude_classes
resume: null
runs_csv: null # for report: a CSV that keeps its rows and gains one for each run
then: [] # eval, explain or export, to run on the best checkpoint after training
backend: auto # auto, reference, numba or triton
name: null # of the experiment preset

model:
  backend: ${backend}
  region: all # or border or centre, the controls for shortcuts

recipe:
  lr: 0.003
  weight_decay: 0.0
  muon: 0.0 # above 0, hidden convolutions learn by Muon at this multiple of lr
  schedule: cosine # or linear, constant
  warmup: 0.1 # like kl_warmup, a fraction of the run
  nll: 1.0 # this and the next four weigh the terms of the loss
  spread: 0.0
  margin: 0.0
  reconstruction: 0.0005
  kl: 0.01
  kl_warmup: 0.2

uncertainty:
  samples: null # weight samples: 100 for predict, else 20
  coverage: 0.9 # of prediction sets
  sets: marginal # or per_class
  ood_score: density # or max_probability, entropy, mutual_information, variance, evidence
  ood_keep: 0.95 # the share of known images that stay under the threshold

eval:
  images: null # at most this many test images
  ood_images: 2000
  robustness_images: 500 # 0 leaves that test out
  compare: null # a deterministic model's checkpoint, to draw beside this one

explain:
  examples: null # images drawn in the report: 6 test images, or up to 32 of `input`
  images: null # for faithfulness: 500 test images, 50 for a large model, none of `input`; 0 leaves it out
  target: null # a class name; the default is the predicted class
  rule: contribution
  methods: [relevance_path, random, edges, intensity, integrated_gradients, grad_cam, occlusion]
  baseline: black # or blur
  steps: 16 # of a deletion or insertion curve

benchmark:
  models: null # the default is all, or the one named by model=
  backends: [kernel, reference, compiled] # compiling takes minutes, so only `model` is compiled
  seconds: 3.0 # for each rate

hydra:
  run:
    dir: .
  sweep:
    dir: ${out}
    subdir: .
  output_subdir: null
  job:
    name: capsnets
    chdir: false
  callbacks:
    sweep:
      _target_: experiments.sweep.SweepWatcher
  help:
    app_name: capsnets
    header: |
      Capsule networks that know when they don't know. A research tool, not a medical device.

        capsnets model=vmg data=covid
        capsnets task=predict ckpt=RUN/checkpoints/best.ckpt input=FOLDER
        capsnets -m model=vmg,cnn seed=0,1,2
