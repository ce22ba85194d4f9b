# @package _global_
model:
  name: em
