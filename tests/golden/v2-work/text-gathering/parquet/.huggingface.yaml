# Written by tokenmill.
configs:
- config_name: default
  data_files:
  - split: test
    path:
    - test/text-00000-27e1a199e5d9e0dbfe87828e59d45a4d.parquet
  - split: train
    path:
    - train/text-00000-b968a7d30509db6af605721dc97669be.parquet
dataset_info:
  features:
  - name: text
    dtype: string
  - name: score
    dtype: int64
  - name: url
    dtype: string
