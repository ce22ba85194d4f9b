# @package _global_
# vmg_plus with more filters at full resolution, and fewer after it.
defaults: [vmg_plus, _self_]
model:
  widths: [16, 32, 32, 32, 32, 40, 4]
