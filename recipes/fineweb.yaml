# yaml-language-server: $schema=../docs/recipe.schema.json
# FineWeb's steps, from one crawl of Common Crawl to tokens. It needs the extras curate and trafilatura.
# docs/crawls.md says how to get warc.paths and the lists, and how the result differs from FineWeb.
tokenizer: openai-community/gpt2
output: data/fineweb
datasets:
  evals:
    sources:
      - {name: gsm8k, hub: openai/gsm8k, config: main, split: test, text: "{question} {answer}"}
  web:
    sources:
      - name: crawl
        path: warc.paths
        files_under: https://data.commoncrawl.org/
        clean:
          - url_filter:
              domains: lists/domains
              urls: lists/urls
              words: lists/banned_words.txt
              soft_words: lists/soft_banned_words.txt
              substrings: lists/banned_subwords.txt
          - extract_html: {extractor: trafilatura}
    clean:
      - language:
          keep: [en]
          model: https://dl.fbaipublicfiles.com/fasttext/supervised-models/lid.176.bin
          min_score: 0.65
      - gopher_repetition
      - gopher_quality
      - c4: {terminal_punctuation: false}
      - fineweb
      - mask_pii
    decontaminate: {against: [evals]}
    near_dedup: true
    metadata: [url, date]
    shuffle: true
