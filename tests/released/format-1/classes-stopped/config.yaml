input: [8, 8, 3]
layers:
- conv: {filters: 4, size: 3, padding: same, bias: false}
- batch_norm
- relu
- residual:
  - conv: {filters: 6, size: 3, stride: 2, padding: same}
  - batch_norm
  - silu
- {dropout: 0.1}
- global_avg_pool
- {dense: classes}
init: {method: he}
loss: cross_entropy
flip_average: true
data: {source: ../photos, validation: 12}
train:
  epochs: 6
  batch_size: 10
  optimizer: adamw
  schedule:
    cosine: {warmup: 0.05, final: 0.0}
  augment: {flip: true, shift: 1, cutout: 0, brightness: 0.0, contrast: 0.0}
  label_smoothing: 0.1
  class_weights: null
  average: 0.8
  patience: null
  shuffle: true
  lr: 0.02
  momentum: 0.9
  beta2: 0.999
  epsilon: 1e-08
  weight_decay: 0.01
  clip: null
seed: 3
device: cpu
precision: fp32
threads: 1
