# yaml-language-server: $schema=../docs/recipe.schema.json
# Many hub datasets in one corpus. Switch a source off with `enabled: false`.
tokenizer: HuggingFaceTB/SmolLM2-135M
output: data/hub-mix
datasets:
  corpus:
    bos: false
    chunk_tokens: 16416588 # 2049 x 8012
    sources:
      - hub: saillab/taco-datasets
        data_dir: # spelled as in the repository
          - multilingual-instruction-tuning-dataset /multilingual-alpaca-52k-gpt-4
          - multilingual-instruction-tuning-dataset /multilinugal-dolly-15k
        text: "{instruction} {input} {output}"
      - {hub: xu-song/cc100-samples, config: "*"}
      - {hub: bigcode/the-stack-smol-xs, config: "*", text: "{content}"}
      - {hub: rvv-karma/Math-QA, split: [train, val, test], text: "{question} {answer}"}
      - {hub: yirenc/general_knowledge_boolean, text: "{question}? {answer}. {passage}"}
      - {hub: fblgit/simple-math, text: "{instruction} = {output}"}
      - {hub: MuskumPillerum/General-Knowledge, text: "{Question} {Answer}"}
      - hub: badrex/llm-emoji-dataset
        text: "{character} {unicode} {short description} {tags} {LLM description}"
      - {hub: nampdn-ai/tiny-textbooks, text: "{textbook}"}
      - {hub: ontocord/fineweb-permissive-multilingual-2m}
      - {hub: gair-prox/open-web-math-pro}
      - {hub: m-a-p/CodeFeedback-Filtered-Instruction, text: "{query} {answer}"}
      - {hub: HuggingFaceH4/CodeAlpaca_20K, text: "{prompt} {completion}"}
      - {hub: microsoft/orca-math-word-problems-200k, text: "{question} {answer}"}
      - hub: iamtarun/python_code_instructions_18k_alpaca
        text: "{instruction} {input} {output}"
