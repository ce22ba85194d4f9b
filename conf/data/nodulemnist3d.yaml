defaults: [_base, _self_]
name: nodulemnist3d
