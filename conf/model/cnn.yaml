# @package _global_
model:
  name: cnn
