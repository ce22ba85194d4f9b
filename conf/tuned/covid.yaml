# @package _global_
data: {epochs: 30, batch_size: 64, image_size: 64, augment: {shift: 4}}
trainer: {monitor: nll}
ood: [cifar10, noise]
