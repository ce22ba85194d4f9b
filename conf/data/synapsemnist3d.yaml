defaults: [_base, _self_]
name: synapsemnist3d
