# @package _global_
model: {activation: elbo}
