# @package _global_
model:
  name: dynamic
