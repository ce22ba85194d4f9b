# @package _global_
data: {epochs: 12, batch_size: 64, augment: {shift: 1, flip: true}}
trainer: {monitor: nll}
ood: [mnist, noise]
