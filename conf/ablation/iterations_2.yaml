# @package _global_
model: {iterations: 2}
