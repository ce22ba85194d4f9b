# @package _global_
# What routing adds: vmg by its own recipe, for 1,000 steps. Run it again with each control, as docs/papers.md shows.
name: routing
trainer: {max_steps: 1000, monitor: last}
uncertainty: {samples: 2}
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      seed: 0,1,2
      data: cifar10,fashion_mnist,covid
