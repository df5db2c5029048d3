# yaml-language-server: $schema=../docs/recipe.schema.json
# Shards named part-<source>-NN.jsonl.zst, with a rule for each source.
tokenizer: TinyLlama/TinyLlama-1.1B-intermediate-step-1431k-3T # or your own Llama tokenizer
output: data/open-llama
datasets:
  pretrain:
    # Documents run together and are cut at read time. To keep them apart, add: pack: {length: 2048}
    sources:
      - path: raw/part-wudao-*.jsonl.zst
        text: "{title}\n{content}"
      - path: raw/part-pile-*.jsonl.zst
      - path: [raw/part-belle-*.jsonl.zst, raw/part-self_instruct-*.jsonl.zst]
        map: open_llama.py:instruction
        repeat: 2
      - path: raw/part-sharegpt-*.jsonl.zst
        map: open_llama.py:exchanges
