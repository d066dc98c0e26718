import json

from workbench.data import summary
from workbench.data.read import read_pairs
from workbench.data.summary import summarise
from workbench.data.tokens import load_tokenizer


def test_counts_cuts_and_bias(load):
    rows = [("a\x1b", "bbb", "c"), ("a", "b" * 20, "b" * 19 + "c"), ("a", "b", "b")]
    dataset = load([dict(zip(("prompt", "chosen", "rejected"), row, strict=True)) for row in rows])
    found = summarise(dataset, load_tokenizer(None), 16, 8)
    data = json.loads(json.dumps(found.to_dict()))
    assert data["lengths"] == {"prompt": [5, 4], "chosen": [4, 21], "rejected": [2, 21], "total": [11, 46]}
    assert (data["cut_pairs"], data["cut_tokens"], data["cut_to_identical"]) == (1, 30, 1)
    assert (data["chosen_longer"], data["rejected_longer"], data["mean_length_difference"]) == (0.5, 0, 1)
    assert data["skipped"] == [{"origin": "pairs.jsonl:3", "reason": "the replies are identical"}]
    assert "1 skipped as the replies are identical: pairs.jsonl:3" in found.text()
    assert "cut 1 of 2 pairs, by 30 tokens" in found.text()
    assert "\x1b" not in found.text()


def test_a_large_set_is_sampled_and_says_so(monkeypatch):
    monkeypatch.setattr(summary, "SAMPLE", 20)
    first, second = (summarise(read_pairs("builtin"), load_tokenizer(None), 512, 256) for _ in range(2))
    assert (first.pairs, len(first.lengths["total"])) == (256, 20)
    assert "sample of 20 pairs" in first.text()
    assert first.to_dict() == second.to_dict()
