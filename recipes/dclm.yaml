# yaml-language-server: $schema=../docs/recipe.schema.json
# DCLM-Baseline's steps, from one crawl of Common Crawl to tokens. It needs the extras crawl and curate.
# docs/crawls.md says how to get warc.paths and the lists, and how the result differs from DCLM's.
tokenizer: EleutherAI/gpt-neox-20b
output: data/dclm
datasets:
  web:
    sources:
      - name: crawl
        path: warc.paths
        files_under: https://data.commoncrawl.org/
        clean:
          - url_filter:
              domains: lists/refinedweb_banned_domains_curated.txt
              words: lists/refinedweb_banned_words_hard_reverse_engineered.txt
              soft_words: lists/refinedweb_banned_words_soft_reverse_engineered.txt
              substrings: lists/refinedweb_banned_words_strict_reverse_engineered.txt
          - extract_html
    clean:
      - language:
          keep: [en]
          model: https://dl.fbaipublicfiles.com/fasttext/supervised-models/lid.176.bin
          min_score: 0.65
      # DCLM asks for 0.8, but does not count punctuation marks as words, as this step does.
      - gopher_quality: {min_words_with_letters: 0.6}
      - gopher_repetition
      - dclm_lines
      - classifier: {model: mlfoundations/fasttext-oh-eli5, label: hq, min_score: 0.018112}
    near_dedup: true # DCLM removes repeated paragraphs instead.
    metadata: [url, date, classifier_score]
    shuffle: true
