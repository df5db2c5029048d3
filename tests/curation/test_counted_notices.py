from tokenmill.batch import joined_notices


def test_the_counts_of_all_batches_are_added_up():
    counts = {"a.jsonl": "1,200", "b.jsonl": "3"}
    notices = [{f"Odd. Rows like this: {count}.": file} for file, count in counts.items()]
    assert joined_notices(notices) == {"Odd. Rows like this: 1,203.": "a.jsonl"}
