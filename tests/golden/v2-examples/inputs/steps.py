def numbered(row):
    try:
        return f"{row['note']} ({12 // row['n']})"
    except ZeroDivisionError:
        return row["note"]


def public(batch):
    return batch.filter(["safe" not in text for text in batch.values("text")], "private")
