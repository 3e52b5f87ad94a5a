"""Batch files."""

import json


def line(name, url="/v1/completions", **body):
    return json.dumps({"custom_id": name, "method": "POST", "url": url, "body": body}, ensure_ascii=False)


def completion(name, tokens, count, **fields):
    fixed = {"temperature": 0, "ignore_eos": True, "return_token_ids": True}
    return line(name, prompt=tokens, max_tokens=count, **fixed | fields)


def rows(text):
    """By custom id, each of which must come once."""
    found = [json.loads(each) for each in text.split("\n") if each]
    assert len({each["id"] for each in found}) == len(found) == len({each["custom_id"] for each in found})
    return {each["custom_id"]: each for each in found}


def tokens_of(row):
    return row["response"]["body"]["choices"][0]["token_ids"]
