defaults: [default, _self_]
devices: 2 # processes on this machine, each with a batch of data.batch_size
