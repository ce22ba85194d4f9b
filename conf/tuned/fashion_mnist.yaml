# @package _global_
data: {epochs: 8, batch_size: 64, augment: {shift: 1, flip: true}}
trainer: {monitor: nll}
ood: [mnist, noise]
