defaults:
  - _self_
  - cluster: null  # cluster=slurm submits the job instead of running it

seed: 0
steps: 2000
save_steps: 100
batch_size: 32
model:
  width: 64
  dropout: 0.1
optimizer:
  lr: 0.01
  weight_decay: 0.0
