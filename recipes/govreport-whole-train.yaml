# yaml-language-server: $schema=../docs/recipe.schema.json
# As govreport.yaml, but the upstream train split stays whole, and its validation split is halved.
output: data/govreport-whole-train
seed: 1234
datasets:
  training: &packed
    sources:
      - &rows
        hub: regisss/scrolls_gov_report_preprocessed_mlperf_2
        input_ids: input_ids
        labels: labels
    pack: {length: 8192}
    overlong: fail
  held-out:
    <<: *packed
    sources: [{<<: *rows, split: validation}]
    split_into: {validation: 0.5, test: 0.5}
export: {format: nemo-npy, output: nemo}
