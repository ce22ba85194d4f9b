# @package _global_
model: {uniform_coupling: true}
