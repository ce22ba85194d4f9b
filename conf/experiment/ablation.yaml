# @package _global_
# One change at a time to the paper's network, from conf/ablation.
defaults:
  - override /data: fashion_mnist
name: ablation
as_published: true
trainer: {max_steps: 1000}
uncertainty: {samples: 5}
eval: {ood_images: 500}
ood: [mnist]
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      ablation: glob(*, exclude=no_capsules)
