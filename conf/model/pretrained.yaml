# @package _global_
model:
  name: pretrained
