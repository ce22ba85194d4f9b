# @package _global_
model:
  name: vb
