defaults: [_base, _self_]
name: fracturemnist3d
