# Weights & Biases, beside the CSV file that is always written.
name: wandb
mode: auto # $WANDB_MODE, else online if you are logged in, else offline
project: capsnets
entity: null
group: null # the default is the sweep's folder name
tags: []
images: false # also upload medical and your own images, and their paths
checkpoints: false # upload best.ckpt as an artifact
