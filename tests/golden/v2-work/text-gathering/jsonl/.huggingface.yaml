# Written by tokenmill.
configs:
- config_name: default
  data_files:
  - split: train
    path:
    - the-job-that-writes-this-has-not-finished
dataset_info:
  features: []
