# yaml-language-server: $schema=../docs/recipe.schema.json
# GovReport for NeMo, from rows that are tokenized already. A seeded 5% of the upstream train split
# becomes validation, and the upstream validation split becomes test.
output: data/govreport
seed: 1234
datasets:
  upstream-train: &packed
    sources:
      - &rows
        hub: regisss/scrolls_gov_report_preprocessed_mlperf_2
        input_ids: input_ids
        labels: labels
    pack: {length: 8192}
    overlong: fail
    split_into: {training: 0.95, validation: 0.05}
  upstream-validation:
    <<: *packed
    sources: [{<<: *rows, split: validation}]
    split_into: null
export:
  format: nemo-npy
  output: nemo
  datasets:
    training: upstream-train/training
    validation: upstream-train/validation
    test: upstream-validation
