defaults: [_base, _self_]
name: adrenalmnist3d
