# @package _global_
model:
  name: dynamic
  widths: [256, 32] # stem channels and primary capsule types
  stem_kernel: 9
  class_dim: 16
  iterations: 3
  uniform_coupling: false
  decoder: true
recipe:
  lr: 0.001
  nll: 0.0
  margin: 1.0
