# @package _global_
data: {epochs: 8, batch_size: 64, augment: {shift: 2, rotate: 10, scale: 0.1}}
trainer: {monitor: nll}
ood: [fashion_mnist, noise]
