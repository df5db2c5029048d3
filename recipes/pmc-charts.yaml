# yaml-language-server: $schema=../docs/recipe.schema.json
# Figures from PubMed Central, pickled in a bucket, for the three stages of an encoder-decoder model.
# The bucket may be gone, and the layout of its rows is inferred: see pmc_charts.py.
tokenizer: google-t5/t5-small
output: data/pmc-charts
datasets:
  seq/train: &seq
    sources:
      - &pairs
        path: &train s3://decoychart/data/pmc_data_train.pkl
        storage: &bucket {anon: true, region_name: ap-southeast-2}
        map: pmc_charts.py:varied_pairs
        repeat: 2
        encoder_text: "{source}"
        decoder_text: "{target}"
    keep: [task]
    max_length: 1024
    max_decoder_length: 256
    overlong: truncate
  seq/val:
    <<: *seq
    sources:
      - <<: *pairs
        path: &test s3://decoychart/data/pmc_data_test.pkl
        map: pmc_charts.py:pairs
        repeat: 1
  generate:
    sources:
      - {path: *test, storage: *bucket, map: "pmc_charts.py:pairs", encoder_text: "{source}"}
    keep: [task, fig_id]
    max_length: 1024
    overlong: truncate
  continuous/train: &continuous
    sources:
      - {path: *train, storage: *bucket, map: "pmc_charts.py:numbers", text: false}
    keep: [chart_type, series]
  continuous/val:
    <<: *continuous
    sources:
      - {path: *test, storage: *bucket, map: "pmc_charts.py:numbers", text: false}
