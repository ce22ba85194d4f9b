# @package _global_
# Only the head learns, however large the set is.
defaults:
  - override /model: vmg_pretrained
name: frozen
model: {frozen: all}
