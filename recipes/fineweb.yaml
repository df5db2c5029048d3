# yaml-language-server: $schema=../docs/recipe.schema.json
# FineWeb's steps in FineWeb's order, from the WARC files of one crawl to tokens. It needs the extras
# crawl and curate. docs/crawls.md says how the result differs from FineWeb itself.
tokenizer: openai-community/gpt2
output: data/fineweb
datasets:
  evals:
    sources:
      - {name: gsm8k, hub: openai/gsm8k, config: main, split: test, text: "{question} {answer}"}
  web:
    sources:
      - name: crawl
        path: crawl/*.warc.gz
        clean: [extract_html]
    clean:
      - language: {keep: [en]}
      - gopher_repetition
      - gopher_quality
      - c4: {terminal_punctuation: false}
      - fineweb
      - mask_pii
    decontaminate: {against: [evals]}
    near_dedup: true
    metadata: [url, date]
    shuffle: true
