# @package _global_
defaults:
  - override /tuned: fashion_mnist
  - override /data: fashion_mnist
  - override /model: vmg_plus
name: best_fashion_mnist
