# yaml-language-server: $schema=../../determined_lite/_internal/search/experiment.schema.json
name: char-asha
entrypoint: python train.py

hyperparameters:
  steps: &steps 270
  lr: {type: log, base: 10, minval: -4, maxval: -1}
  model:
    width: {type: categorical, vals: [32, 64]}
    dropout: {type: double, minval: 0, maxval: 0.3}

searcher:
  name: async_halving
  metric: loss
  max_trials: 12
  time_metric: batches
  max_time: *steps
  num_rungs: 3 # at 30, 90 and 270 batches
  divisor: 3

reproducibility:
  experiment_seed: 0
