# @package _global_
model: {iterations: 5}
