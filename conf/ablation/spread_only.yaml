# @package _global_
recipe: {nll: 0.0, spread: 1.0}
