# @package _global_
defaults: [em, _self_]
model:
  widths: [64, 16, 16, 16]
