# @package _global_
# One change at a time to VMG, from conf/ablation.
defaults:
  - override /data: fashion_mnist
name: ablation
trainer: {max_steps: 3000}
ood: [mnist]
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      ablation: glob(*, exclude=no_capsules)
