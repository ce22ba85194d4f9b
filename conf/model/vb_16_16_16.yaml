# @package _global_
defaults: [vb, _self_]
model:
  widths: [64, 16, 16, 16]
