# @package _global_
recipe: {spread: 0.0}
