# @package _global_
# What the capsules add: vmg_plus by the recipe in conf/tuned, with uniform coupling, and as a stem with no capsules.
defaults:
  - override /tuned: ${data}
  - override /model: vmg_plus
name: controls
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      data: fashion_mnist,covid
      ablation: baseline,uniform_coupling,no_capsules
