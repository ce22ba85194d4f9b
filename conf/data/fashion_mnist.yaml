defaults: [_base, _self_]
name: fashion_mnist
