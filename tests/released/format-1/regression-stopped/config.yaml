input: [3]
layers:
- {dense: 6}
- tanh
- {dense: 6}
- batch_norm
- arctan
- {dense: 1}
init: {method: equalized, beta: 0.7, variance: sample, fan: in}
loss: mse
flip_average: false
data: {source: ../table.npz, validation: 9}
train:
  epochs: 6
  batch_size: 8
  optimizer: sgd
  schedule:
    constant: {}
  augment: null
  label_smoothing: 0.0
  class_weights: null
  average: null
  patience: null
  shuffle: true
  lr: 0.002
  momentum: 0.9
  l2: 0.0001
  nesterov: false
  clip: null
seed: 0
device: cpu
precision: auto
threads: 1
