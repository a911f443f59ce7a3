name: grid
entrypoint: python trial.py
hyperparameters:
  x: {type: categorical, vals: [1, 2]}
searcher: {name: grid, metric: loss}
