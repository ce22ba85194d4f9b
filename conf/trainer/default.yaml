max_epochs: null # with neither of these, data.epochs; with both, whichever ends first
max_steps: null
accelerator: auto # a CUDA GPU if there is one, else the CPU
devices: 1
precision: 32-true # or bf16-mixed, 16-mixed
compile: false # torch.compile the network, with CUDA graphs on a GPU
gradient_clip_val: null
threads: null # the default shares the cores out among parallel jobs and processes
monitor: accuracy # the validation score that picks best.ckpt: accuracy, balanced_accuracy or nll
checkpoint_seconds: 60 # last.ckpt is written this often, and after each epoch
