task: study
seed: 0
out: stopped
ckpt: null
init: null
input: null
ood: null
resume: null
runs_csv: null
then: []
backend: auto
name: null
as_published: false
model:
  name: cnn
  backend: auto
  region: all
  pooling: null
  widths:
  - 4
  - 4
  - 4
  - 8
  stem_kernel: 3
  dropout: 0.1
recipe:
  lr: 0.01
  weight_decay: 0.05
  muon: 0.0
  matrix_muon: 0.0
  stem_rate: 1.0
  finetune: auto
  schedule: cosine
  warmup: 0.1
  nll: 1.0
  spread: 0.0
  margin: 0.0
  reconstruction: 0.0005
  kl: 0.01
  kl_warmup: 0.2
  imbalance: 0.0
data:
  name: folder
  root: /tmp/format5/study/scans
  download: true
  download_timeout: 60.0
  kaggle_dataset: tawsifurrahman/covid19-radiography-database
  cache_dir: null
  csv: null
  columns:
    path: null
    label: null
    group: null
    split: null
  finding: null
  findings: []
  uncertain: null
  blank: null
  sample: null
  covariates: []
  skip_unlabelled: false
  use_tables: true
  class_level: null
  find_groups: true
  group_level: null
  group_pattern: null
  dicom_groups: true
  near_copies: null
  same_patients: null
  image_size: 16
  resize: pad
  channels: null
  bit_depth: null
  guessed_depth: null
  window: []
  planes: null
  skip_unreadable: false
  val_fraction: 0.4
  test_fraction: 0.2
  calibration_fraction: 0.5
  split_seed: 0
  train_size: null
  exclude_classes: []
  batch_size: 32
  class_weighting: false
  augment:
    shift: 0
    rotate: 0.0
    scale: 0.0
    flip: false
    blur: 0.6
    sharpen: 0.5
    resolution: 0.1
    gamma: 0.1
    contrast: 0.1
    noise: 0.005
  epochs: 30
trainer:
  max_epochs: null
  max_steps: 30
  accelerator: auto
  devices: 1
  num_nodes: 1
  precision: 32-true
  compile: false
  gradient_clip_val: null
  accumulate_grad_batches: 1
  threads: 1
  monitor: accuracy
  sparse_validation: true
  checkpoint_seconds: 60.0
callbacks: {}
logger:
  name: csv
  mode: auto
  project: capsnets
  entity: null
  group: null
  tags: []
  images: false
  checkpoints: false
uncertainty:
  samples: 2
  coverage: 0.9
  sets: both
  ood_score: neighbours
  ood_keep: 0.95
  layers: all
  flatten: true
  risk: null
  risk_confidence: 0.9
  positive: null
  sensitivity: null
  specificity: null
eval:
  images: null
  ood_images: 2000
  robustness_images: null
  compare: null
  by: []
  order: null
  class_map: null
explain:
  examples: null
  images: null
  target: null
  rule: weights
  methods:
  - relevance_path
  - random
  - edges
  - intensity
  - integrated_gradients
  - grad_cam
  - occlusion
  baseline: black
  steps: 16
  patches: 8
planted:
  steps: 1000
  images: null
  methods:
  - relevance_path
  - integrated_gradients
  - grad_cam
  - occlusion
  - edges
  split: test
  radius: 0.06
  contrast: 0.3
study:
  models: []
  folds: 2
  repeats: 1
  leave_out: null
  final: ensemble
  search: false
search:
  trials: 20
  prune: true
  space: {}
benchmark:
  models: []
  backends:
  - kernel
  - reference
  - compiled
  seconds: 3.0
