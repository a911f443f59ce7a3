# yaml-language-server: $schema=../../determined_lite/_internal/search/experiment.schema.json
name: spirals
entrypoint: model_def:SpiralTrial

hyperparameters:
  global_batch_size: 64
  lr: {type: log, base: 10, minval: -4, maxval: -1}
  dropout: {type: double, minval: 0, maxval: 0.3}

searcher:
  name: async_halving
  metric: loss
  max_trials: 9
  max_length: {epochs: 9}
  num_rungs: 3 # after 1, 3 and 9 epochs
  divisor: 3

min_validation_period: {epochs: 1}

reproducibility:
  experiment_seed: 0
