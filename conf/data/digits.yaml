defaults: [_base, _self_]
name: digits
augment: {shift: 1, rotate: 8, scale: 0.08}
