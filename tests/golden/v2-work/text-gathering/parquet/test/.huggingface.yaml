# Written by tokenmill.
configs:
- config_name: default
  data_files:
  - split: train
    path:
    - text-00000-27e1a199e5d9e0dbfe87828e59d45a4d.parquet
dataset_info:
  features:
  - name: text
    dtype: string
  - name: score
    dtype: int64
  - name: url
    dtype: string
