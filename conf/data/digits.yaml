defaults: [_base, _self_]
name: digits
epochs: 12
augment: {shift: 1, rotate: 8, scale: 0.08}
