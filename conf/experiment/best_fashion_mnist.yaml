# @package _global_
defaults:
  - override /tuned: fashion_mnist
  - override /data: fashion_mnist
  - override /model: vmg_plus_wide
name: best_fashion_mnist
data: {epochs: 72, batch_size: 128, augment: {shift: 2}}
recipe: {weight_decay: 0.04}
