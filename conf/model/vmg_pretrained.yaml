# @package _global_
model:
  name: vmg_pretrained
