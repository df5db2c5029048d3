# Written by tokenmill.
configs:
- config_name: default
  data_files:
  - split: train
    path:
    - text-00000-fa05a40d39c5ec13e69e9e09b33e7973.jsonl
    - text-00001-782d327fbd5a0f15fcd06df3b863b5a0.jsonl
    - text-00002-23a4c7150eda10bfc18531ef076fdf96.jsonl
dataset_info:
  features:
  - name: text
    dtype: string
  - name: score
    dtype: int64
  - name: url
    dtype: string
