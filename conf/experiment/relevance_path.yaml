# @package _global_
# The network of the relevance-path paper, with 2-D class capsules, and its figures 4 to 7.
defaults:
  - override /data: mnist
  - override /model: dynamic
name: relevance_path
model: {class_dim: 2}
data: {image_size: 28, epochs: 2}
then: [explain]
