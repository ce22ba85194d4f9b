defaults: [_base, _self_]
name: cifar10
