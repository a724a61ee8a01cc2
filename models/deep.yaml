# 1,000 dense layers with the paper's arctan, and no shortcuts or normalisation.
input: [28, 28, 1]
layers:
  - dense: 512
  - arctan
  - repeat: {times: 998, layers: [dense: 32, arctan]}
  - dense: classes
init: orthogonal
data: {source: mnist}
train:
  epochs: 6
  batch_size: 64
  optimizer: adamw
  lr: 0.002
  inner_rate: 0.01 # The changes of 998 layers add up.
  weight_decay: 0
  schedule: cosine
  augment: {shift: 1}
precision: fp32
seed: 0
