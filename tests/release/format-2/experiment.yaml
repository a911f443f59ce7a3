name: grid
entrypoint: python trial.py && cat ready
hyperparameters:
  x: {type: categorical, vals: [1, 2]}
searcher: {name: grid, metric: loss}
