# @package _global_
data: {train_size: 500}
