# @package _global_
model:
  name: cnn
  widths: [16, 24, 24, 32]
  stem_kernel: 3
  dropout: 0.1
recipe:
  lr: 0.01
  weight_decay: 0.05
