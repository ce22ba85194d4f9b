# @package _global_
model: {activation: entropy}
