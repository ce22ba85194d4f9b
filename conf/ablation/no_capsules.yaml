# @package _global_
model: {capsules: false}
