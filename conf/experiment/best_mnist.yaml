# @package _global_
defaults:
  - override /tuned: mnist
  - override /data: mnist
  - override /model: vmg_plus
name: best_mnist
