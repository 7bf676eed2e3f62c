data: ../data
init: ../../0.1.0/model.safetensors
pooling: align
epochs: 2
seed: 0
precision: fp32
short_side: 64
long_side: 96
strides: [4]
anchor_sizes:
- [16.0]
- [32.0]
anchor_ratios: [0.5, 1.0, 2.0]
proposals: 100
max_detections: 50
batch_size: 4
learning_rate: 0.0021
backbone_learning_rate: 0.0021
weight_decay: 0.05
box_samples: 32
averaging: 0.15
zoom: 1.25
colour: 0.1
mirror: true
flip: false
format_version: 1
