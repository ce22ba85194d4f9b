# @package _global_
defaults:
  - override /tuned: cifar10
  - override /data: cifar10
  - override /model: vmg_plus_wide
name: best_cifar10
data: {epochs: 64, batch_size: 128}
recipe: {weight_decay: 0.03}
