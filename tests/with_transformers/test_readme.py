"""The README's fine-tuning job, from the command to the trainer."""

import shlex

from tests.support.datasets import write_jsonl
from tests.support.manual import ROOT, example, replaced, run_python, run_shell
from tests.support.texts import decoded
from tests.with_transformers.runs import tiny

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def test_only_the_replies_are_trained(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    questions = [{"role": "user", "content": f"Is {number} a number?"} for number in range(2)]
    chats = [{"messages": [each, {"role": "assistant", "content": "Yes."}]} for each in questions]
    write_jsonl(tmp_path / "chats.jsonl", chats)
    # One chat fills such a pack, and the logits of longer rows would take gigabytes.
    changes = {"2048": 48, "tokenmill": shlex.quote(str(ROOT / ".venv/bin/tokenmill"))}
    run_shell(replaced(example("README.md", "--messages"), changes))

    labels, model = [], tiny(vocab_size=49152)
    model.register_forward_pre_hook(
        lambda _, __, inputs: labels.append(inputs.get("labels")), with_kwargs=True
    )
    loading = {f'AutoModelForCausalLM.from_pretrained("{SMOL}")': "small"}
    run_python(replaced(example("README.md", "TokenTrainer("), loading), small=model)

    (trained,) = (each for each in labels if each is not None)
    assert decoded(trained[trained != -100].tolist(), SMOL) == "Yes.<|im_end|>" * 2
    assert (tmp_path / "checkpoints/checkpoint-1/loader_state.json").exists()
