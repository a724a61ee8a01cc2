# A pretrained network, for your own photos: minidnn train photos.yaml data.source=FOLDER
# Add train.epochs=10 to fine-tune the whole network. docs/pretrained.md has faster models.
start:
  model: hf://timm/convnext_tiny.fb_in22k@342f2588bb2ea79d793d0712c9be16ec6ae0149a
  frozen: batch_norms # A batch's own statistics would move the features from under the solved head.
train:
  solve_head: true # The first epoch solves the last layer on frozen features.
  epochs: auto # 1, or 10 if some classes are each other's mirror image.
  class_weights: auto

  # The rest is for any further epochs.
  batch_size: 16
  optimizer: adamw
  lr: 0.001
  backbone_rate: 0.1
  weight_decay: 0.05
  clip: 1
  schedule: {one_cycle: {warmup: 0.1}}
  augment: {flip: auto, crop: 0.5, mixup: 0.2}
seed: 0
