"""The per-source functions of open-llama.yaml."""

from itertools import pairwise


def instruction(row):
    """One example, or none if the row has no answer."""
    question = "\n".join(filter(None, [row.get("instruction"), row.get("input")]))
    if not (row.get("output") or "").strip():
        return None
    return {"text": f"user:{question}\nsystem:{row['output'].strip()}"}


def exchanges(row):
    """One example for each question that was answered."""
    for asked, answered in pairwise(row["conversations"]):
        if (asked["from"], answered["from"]) == ("human", "gpt"):
            yield {"text": f"user:{asked['value']}\nsystem:{answered['value']}"}
