# @package _global_
model:
  name: multilane
  widths: [32, 64, 128, 14] # Gabor filters, two convolutions, and primary capsule types of a lane
  class_dim: 16
  iterations: 3
  uniform_coupling: false
  power: 2.0
  decoder: true
recipe:
  lr: 0.001
  nll: 0.0
  margin: 1.0
