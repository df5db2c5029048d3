"""The step `mask_pii`."""

import json
from collections import Counter
from ipaddress import IPv6Address

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.curation.support import cleaned
from tests.support.datasets import build, documents, ledger, write_jsonl
from tests.support.texts import decoded
from tokenmill import TokenmillError
from tokenmill.batch import METADATA
from tokenmill.curation.addresses import EMAIL, EMAILS, IP_ADDRESSES, IPV4, IPV6
from tokenmill.errors import UsageError

MASKED = {
    "Write to <ann.o'neil+news@mail.uni-bonn.de>.": f"Write to <{EMAIL}>.",
    "'BOB@HOST.CO.UK', mailto:x_1@a.io?subject=Hi": f"'{EMAIL}', mailto:{EMAIL}?subject=Hi",
    "Wait...josé.müller@bücher.de,иван@почта.рф": f"Wait...{EMAIL},{EMAIL}",
    "请联系wang@qq.com谢谢、或93.184.216.34。": f"请联系{EMAIL}谢谢、或{IPV4}。",
    r"print('To:\nann@a.io\t8.8.8.8')": rf"print('To:\n{EMAIL}\t{IPV4}')",
    "From 8.8.8.8. Or http://93.184.216.34:80/a": f"From {IPV4}. Or http://{IPV4}:80/a",
    "5.6.7.8-5.6.7.9 host-93.184.216.34 ip=1.1.1.1": f"{IPV4}-{IPV4} host-{IPV4} ip={IPV4}",
    "https://who.is/93.184.216.34 root@172.32.0.1": f"https://who.is/{IPV4} root@{IPV4}",
    "93.184.216.34 Mozilla": f"{IPV4} Mozilla",
    "[2606:4700:4700::1111]:53, 2A00:1450:4001:81b:0:0:0:200e.": f"[{IPV6}]:53, {IPV6}.",
    "addr:2a03:2880::/32 ::ffff:8.8.8.8 2600::1": f"addr:{IPV6}/32 ::ffff:{IPV4} {IPV6}",
}
UNTOUCHED = [
    "10.0.0.1 172.16.5.4 192.168.1.1 127.0.0.1 169.254.1.1 100.64.0.1 224.0.0.1 255.255.255.0",
    "::1 fe80::1 fd00:2345:2345::1 2001:db8::5",
    "20:30:45 2024:12:25 a[2000::2] a[2000:3000:2] 2c:54:91:88",
    "version 2.4.1.7, v1.2.3.4, v. 1.2.3.4, Version: 63.0.1.2, Chrome/120.0.0.0, six==1.2.3.4",
    "lib-2.4.1.7 1.2.3.4-beta 1.2.3.4.tar.gz 1.3.6.1.4.1 999.1.1.1 1.02.3.4 section 3.1.2.4",
    "3.1.2.4 Error codes\n## 3.1.2.5. More",
    "git@github.com:a/b.git logo@2x.png react@18.2.0 @ann a@b user@example.org a @ b.com",
    f"{EMAIL} {IPV4} {IPV6}",
]


def test_addresses_are_replaced_and_counted():
    batch = cleaned(["mask_pii"], [*MASKED, *UNTOUCHED])
    assert batch.values("text") == [*MASKED.values(), *UNTOUCHED]
    assert batch.ledger.changes == {"masked_emails": 7, "masked_ip_addresses": 16}


def test_either_kind_can_be_left():
    texts = ["a@b.io 8.8.8.8"]
    assert cleaned([{"mask_pii": {"emails": False}}], texts).values("text") == [f"a@b.io {IPV4}"]
    only_emails = [{"mask_pii": {"ip_addresses": False}}]
    assert cleaned(only_emails, texts).values("text") == [f"{EMAIL} 8.8.8.8"]
    with pytest.raises(UsageError, match="would mask nothing"):
        cleaned([{"mask_pii": {"emails": False, "ip_addresses": False}}], texts)


@given(st.lists(st.sampled_from([0, 0, 1, 0xABCD]), min_size=7, max_size=7), st.booleans())
def test_any_spelling_of_a_public_ipv6_address_is_masked_whole(groups, is_short):
    address = IPv6Address(":".join(f"{group:x}" for group in [0x2A01, *groups]))
    text = address.compressed if is_short else address.exploded
    assert cleaned(["mask_pii"], [f"At {text}."]).values("text") == [f"At {IPV6}."]


@given(
    st.lists(st.sampled_from([*"@.:\\n- é中", "ab", "8", "8.8", "2a01", "::", ".io"]), max_size=14)
)
def test_the_quick_search_misses_nothing(pieces):
    expected = text = "x " + "".join(pieces)
    for mask in (*EMAILS, *IP_ADDRESSES):
        expected = mask.apply(expected, Counter())
    assert cleaned(["mask_pii"], [text]).values("text") == [expected]


@pytest.mark.parametrize(
    "keys",
    [
        {"prompt": "{a}", "completion": "{a}"},
        {"prompt": "{a}", "chosen": "{a}", "rejected": "{a}!"},
        {"encoder_text": "{a}", "decoder_text": "{a}"},
        {"messages": "messages", "tools": "tools", "template_variables": "variables"},
        {"messages": "messages", "chosen": "a", "rejected": "a"},
    ],
    ids=" ".join,
)
def test_every_text_of_every_kind_is_masked(keys):
    def row(address):
        text = f'Ask\n{address} "ü"'
        call = {"function": {"name": "send", "arguments": json.dumps({"to": f"\n{address}"})}}
        reply = {"role": "assistant", "content": text, "thinking": text, "tool_calls": [call]}
        messages = [{"role": "system", "content": text}, {"role": "user", "content": text}, reply]
        tools, kept = [{"name": "send", "description": text}], [text, "1.50"]
        return {
            "a": text,
            "messages": messages,
            "tools": tools,
            "variables": {"x": text},
            "k": kept,
        }

    masked = cleaned(["mask_pii"], [row("ann@a.io")], keep=["k"], **keys)
    assert masked.rows == cleaned([], [row(EMAIL)], keep=["k"], **keys).rows


def test_json_that_spells_an_address_with_escapes_is_masked():
    messages = r'[{"role": "user", "content": "ann\u0040a.io \ud83d"}]'
    (cell,) = cleaned(["mask_pii"], [{"m": messages}], messages="m").values("messages")
    assert json.loads(cell) == [{"role": "user", "content": f"{EMAIL} \ud83d"}]


def test_a_dataset_holds_the_masked_text_and_ids_are_refused(tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", [{"text": "Ask ann@a.io", "ids": [1, 2]}])
    source = {"path": path, "text": "{text}<|end|>", "special_tokens": "template"}
    output = build(tmp_path / "out", source, clean=["mask_pii"], eos=False)
    assert [(decoded(ids[:-1]), ids[-1]) for ids in documents(output)] == [(f"Ask {EMAIL}", 0)]
    assert ledger(output)["changes"] == {"masked_emails": 1}
    with pytest.raises(TokenmillError, match="mask_pii needs"):
        build(tmp_path / "ids", {"path": path, "input_ids": "ids"}, clean=["mask_pii"])


def test_addresses_in_metadata_stay_and_get_a_notice():
    urls = ["https://a.org/?from=ann@a.io", "http://10.0.0.1/", None, "http://8.8.8.8/"]
    rows = [{"text": "a", "url": url, "to": ["bob@a.io"], "n": 1, "id": "x"} for url in urls]
    batch = cleaned(["mask_pii"], rows, metadata=["url", "to", "n", "id"])
    assert batch.values(METADATA + "url") == urls
    counts = {text.split("'")[1]: text[-2] for text in batch.origin.notices}
    assert (counts, batch.ledger.changes) == ({"url": "2", "to": "4"}, {})
