# @package _global_
model:
  name: covariates
