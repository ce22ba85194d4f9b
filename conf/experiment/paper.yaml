# @package _global_
# The VMG paper's protocol, for every row of its tables and for a CNN. It takes weeks on two cores.
name: paper
as_published: true
trainer: {max_epochs: 100}
recipe: {lr: 0.001, schedule: constant, weight_decay: 0.0}
data:
  batch_size: 32
  augment: {shift: 0, blur: 0, sharpen: 0, resolution: 0, gamma: 0, contrast: 0, noise: 0}
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      model: vmg,vb,vb_16_16_16,vb_16_32_32,em_16_16_16,em_16_32_32,multilane,dynamic,cnn
      data: mnist,fashion_mnist,cifar10,covid
