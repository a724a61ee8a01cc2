# The default for your own photos: minidnn train images.yaml data.source=FOLDER
input: [96, 96, 3]
layers:
  - conv: {filters: 32, size: 4, stride: 2, padding: same, bias: false}
  - max_pool: 2
  - batch_norm
  - relu
  - conv: &64 {filters: 64, size: 3, padding: same, bias: false}
  - max_pool: 2
  - batch_norm
  - relu
  - residual: [conv: *64, batch_norm, relu, conv: *64, batch_norm, relu]
  - conv: &128 {<<: *64, filters: 128}
  - max_pool: 2
  - batch_norm
  - relu
  - residual: [conv: *128, batch_norm, relu, conv: *128, batch_norm, relu]
  - global_max_pool
  - dense: classes
init: he
flip_average: auto
train:
  epochs: auto # 100 for up to 2,500 photos, and fewer for more.
  batch_size: 32
  optimizer: adamw
  lr: 0.004
  beta2: 0.99
  weight_decay: 0.2
  schedule: {one_cycle: {warmup: 0.2}}
  label_smoothing: 0.1
  class_weights: auto # Balanced, if some classes are rare.
  augment: {flip: auto, shift: 0.125, cutout: 0.25, brightness: 0.3, contrast: 0.3} # No flips if they change labels.
seed: 0
