defaults: [_base, _self_]
name: digits
epochs: 16
augment: {shift: 1, rotate: 8, scale: 0.08}
