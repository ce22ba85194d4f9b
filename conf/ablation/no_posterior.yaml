# @package _global_
model: {posterior: false}
