# @package _global_
model:
  name: vmg_plus
