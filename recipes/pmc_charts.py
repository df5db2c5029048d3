"""The functions of pmc-charts.yaml. Each takes one figure:

all_text                       the article
captions.title, captions.p     lists of strings
fig_id, fig_index              fig_index gives, by id, the offsets at which the article cites it
task1.output.chart_type
task6.output["data series"]    [{"name": ..., "data": [{"x": ..., "y": ...}]}]; may be missing
"""

CONTEXT_CHARACTERS = 1500  # on each side of the citation


def pairs(figure, citation=0):
    """One example for each task that the figure has a target for."""
    captions = figure.get("captions") or {}
    caption = " ".join([*(captions.get("title") or []), *(captions.get("p") or [])])
    names = [str(each["name"]) for each in _series(figure) if each.get("name")]
    middle = _citations(figure)[citation]
    nearby = figure["all_text"][max(0, middle - CONTEXT_CHARACTERS) : middle + CONTEXT_CHARACTERS]
    tasks = {"caption": (nearby, caption), "series_name": (caption, "; ".join(names))}
    return [
        {"task": task, "source": f"{task}: {source}", "target": target, "fig_id": figure["fig_id"]}
        for task, (source, target) in tasks.items()
        if source and target
    ]


def varied_pairs(figure, rng):
    """For training: each repeat reads around a citation chosen at random."""
    return pairs(figure, citation=rng.integers(len(_citations(figure))))


def numbers(figure):
    series = [[point["y"] for point in each["data"]] for each in _series(figure)]
    return (
        {"chart_type": figure["task1"]["output"]["chart_type"], "series": series}
        if series
        else None
    )


def _citations(figure):
    offsets = (figure.get("fig_index") or {}).get(figure["fig_id"]) or [0]
    return [at if isinstance(at, int) else at[0] for at in offsets]


def _series(figure):
    return ((figure.get("task6") or {}).get("output") or {}).get("data series") or []
