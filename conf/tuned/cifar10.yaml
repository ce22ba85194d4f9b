# @package _global_
data: {epochs: 20, batch_size: 64, augment: {shift: 2, flip: true}}
trainer: {monitor: nll}
ood: [mnist, noise]
