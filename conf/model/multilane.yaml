# @package _global_
model:
  name: multilane
