# @package _global_
# New viewpoints of smallNORB. Each epoch's weights are kept, for `python -m benchmarks.viewpoints`.
defaults:
  - override /data: smallnorb_azimuth
name: viewpoints
trainer: {max_steps: 1680, monitor: last}
callbacks:
  stages:
    _target_: lightning.pytorch.callbacks.ModelCheckpoint
    filename: stage-{step}
    save_top_k: -1
    save_weights_only: true
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      model: vmg,vb,em,cnn,vmg_plus
      data: smallnorb,smallnorb_azimuth
