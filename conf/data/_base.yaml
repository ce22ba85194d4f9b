# What every data set starts from.
epochs: 30 # unless trainer.max_epochs or trainer.max_steps is set
root: null # $CAPSNETS_DATA, else ./data
download: true
download_timeout: 60 # seconds of silence
cache_dir: null # $CAPSNETS_CACHE, else ~/.cache/capsnets
image_size: 32
channels: null # 1 or 3; the default is colour only if the images have it
bit_depth: null
skip_unreadable: false
val_fraction: null # the set's own
test_fraction: 0.2 # where the set has no test images of its own
calibration_fraction: 0.5 # of the validation images
split_seed: 0
train_size: null
exclude_classes: []
batch_size: 32
class_weighting: false
augment:
  shift: 0 # pixels
  rotate: 0 # degrees
  scale: 0 # fraction
  flip: false
