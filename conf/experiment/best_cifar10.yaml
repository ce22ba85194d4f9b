# @package _global_
defaults:
  - override /tuned: cifar10
  - override /data: cifar10
  - override /model: vmg_plus
name: best_cifar10
