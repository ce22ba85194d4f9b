# `--help` lists every option, with its default and its meaning.
defaults:
  - schema
  - _self_
  - data: digits
  - model: null # vmg_pretrained for data=folder, and else vmg
  - trainer: default
  - logger: wandb
  - callbacks: null
  - optional tuned: null
  - ablation: null
  - experiment: null
  - override hydra/job_logging: none
  - override hydra/hydra_logging: none

out: outputs/${now:%Y-%m-%d/%H-%M-%S-%f}
model:
  backend: ${backend}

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
