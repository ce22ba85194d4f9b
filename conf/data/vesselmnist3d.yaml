defaults: [_base, _self_]
name: vesselmnist3d
