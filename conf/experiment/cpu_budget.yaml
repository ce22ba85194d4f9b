# @package _global_
# Every model on every set, with 96,000 training images each.
name: cpu_budget
trainer: {max_steps: 3000}
data: {batch_size: 32}
ood: [noise, digits]
then: [explain]
explain: {examples: 2, images: 32}
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      model: vmg,vmg_plus,cnn,vb,em,multilane,dynamic
      data: mnist,fashion_mnist,cifar10,covid
