defaults: [_base, _self_]
name: organmnist3d
