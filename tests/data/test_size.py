"""Large data is read and tokenised once, by helpers, into the cache, and gives what a small set would."""

import hashlib
import json
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import psutil
import pytest

import workbench as wb
from support import finished
from workbench import wire
from workbench.data import helpers, read, schedule, tokenising, watch
from workbench.data.inputs import Inputs
from workbench.data.tokenizer_files import byte_ids
from workbench.data.tokens import Tokenizer, load_tokenizer
from workbench.errors import StoppedError
from workbench.files import cache_dir
from workbench.rules import resolve
from workbench.runner import quality
from workbench.runner.experiment import Experiment
from workbench.runner.plan import make_plan
from workbench.runner.prepared import PreparedRun

TRIMMING = (
    "{% for m in messages %}{{ m.role }}:{{ m.content | trim }}<|eos|>{% endfor %}"
    "{{ 'assistant:' if add_generation_prompt }}"
)
BASE = wb.Config(
    model="tiny-dense", data="pairs.jsonl", chat_template=TRIMMING, max_seq_len=64, eval_data=0.1, rounds=0
)


@pytest.fixture(autouse=True)
def pairs():
    """Every seventh is skipped once it is templated, and every fifth is cut."""
    records = [
        {
            "prompt": f"Why {n}?" * (9 if n % 5 == 0 else 1),
            "chosen": f"So ’{n}",
            "rejected": f"No {n}" if n % 7 else f"So ’{n} ",
        }
        for n in range(250)
    ]
    Path("pairs.jsonl").write_text("".join(json.dumps(record | {"source": "x"}) + "\n" for record in records))


@pytest.fixture
def as_large(monkeypatch, tmp_path):
    def switch():
        monkeypatch.setenv("WORKBENCH_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(read, "LARGE_SOURCE", 0)
        monkeypatch.setattr(tokenising, "MANY_PAIRS", 20)

    return switch


def prepared(**settings):
    return PreparedRun(resolve(BASE.replace(**settings)))


def all_about(run):
    return run.key(), run.mathematics(), run.data_summary(), list(run.notices()), [(p, p.origin) for p in run.pairs]


def forbid_helpers(monkeypatch):
    monkeypatch.setattr(helpers, "each", lambda *_, **__: pytest.fail("it was not taken from the cache"))


@pytest.mark.slow
@pytest.mark.parametrize("length", [{"max_steps": 9}, {"num_train_epochs": 1.5}], ids=str)
def test_helpers_and_the_cache_change_nothing(length, as_large, monkeypatch):
    small = prepared(**length)
    assert small.data_summary()["skipped"] and small.data_summary()["cut_pairs"]
    as_large()
    large = prepared(**length)
    assert large.schedule.examples.shelf.file and not small.schedule.examples.shelf.file
    assert all_about(large) == all_about(small)
    forbid_helpers(monkeypatch)
    assert all_about(prepared(**length)) == all_about(small)


@pytest.mark.slow
def test_the_cache_serves_only_the_same_tokens(as_large, monkeypatch):
    as_large()
    hashes = {prepared(num_train_epochs=1, **changes).schedule.identity() for changes in (
        {}, {"max_seq_len": 50}, {"chat_template": "auto"}, {"split_seed": 1},
    )}  # fmt: skip
    Path("pairs.jsonl").write_text(Path("pairs.jsonl").read_text().replace("Why", "How"))
    assert len(hashes | {prepared(num_train_epochs=1).schedule.identity()}) == 5
    forbid_helpers(monkeypatch)
    prepared(num_train_epochs=3, seed=5, beta=0.5)


@pytest.mark.slow
def test_ranks_read_the_cache_and_train_the_same(as_large, monkeypatch):
    settings = BASE.replace(max_steps=4, ranks=2).given()
    small = finished(**settings)
    as_large()
    large = finished(**settings)
    assert large.steps["loss"].tolist() == small.steps["loss"].tolist()
    np.testing.assert_array_equal(large.arrays["gradient 2"], small.arrays["gradient 2"])


@pytest.mark.slow
def test_tokens_travel_with_the_job_if_ranks_cannot_open_them(as_large):
    as_large()
    run = prepared(num_train_epochs=1)
    assert not len(run.training().schedule.examples.shelf.content)
    elsewhere = run.schedule.for_ranks(run.config.model_copy(update={"hosts": ("a",)}))
    Path(run.schedule.examples.shelf.file).unlink()
    sent = wire.decode(wire.encode(run.training())).schedule
    assert sent.hash_of(9) == elsewhere.hash_of(9) == run.schedule.hash_of(9)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["pairs", "tokens"])
def test_a_damaged_cache_is_never_trained_on(kind, as_large):
    as_large()
    expected = all_about(prepared(num_train_epochs=1))
    (file,) = cache_dir(kind).iterdir()
    whole = file.read_bytes()
    file.write_bytes(whole[:-40])
    assert all_about(prepared(num_train_epochs=1)) == expected
    file.write_bytes(whole[:4000] + bytes(2000) + whole[6000:])
    with pytest.raises(wb.InputError, match="was damaged"):
        all_about(prepared(num_train_epochs=1))
    assert all_about(prepared(num_train_epochs=1)) == expected


def test_no_first_step_waits_unasked_for_a_large_reference(monkeypatch):
    plan = make_plan(BASE.replace(num_train_epochs=1), {"beta": [0.1, 0.2]})
    assert all(run.config.precompute_reference for run in Experiment(plan)._runs)
    monkeypatch.setattr(quality, "MOST_SHARED", 100)
    assert not any(run.config.precompute_reference for run in Experiment(plan)._runs)


def test_a_study_tokenises_once(monkeypatch):
    calls = []
    tokenise = Tokenizer.tokenise
    monkeypatch.setattr(Tokenizer, "tokenise", lambda *arguments: calls.append(1) or tokenise(*arguments))
    Experiment(make_plan(BASE.replace(num_train_epochs=1), {"beta": [0.1, 0.2], "seed": [0, 1]})).prepare()
    assert len(calls) == 250


@pytest.mark.parametrize("doing", ["reading pairs.jsonl", "tokenising"])
def test_stop_while_preparing_leaves_nothing(doing, as_large):
    as_large()
    load_tokenizer(None, TRIMMING)
    before = set(psutil.Process().children())
    seen = []

    def listen(experiment, _):
        if (work := experiment.progress.on_data) and work.doing == doing:
            seen.append((work.doing, work.total))
            experiment.stop()

    experiment = Experiment(make_plan(BASE.replace(num_train_epochs=1)), listener=listen)
    assert not experiment.run() and experiment.progress.stage == "stopped"
    assert (doing, 250 if doing == "tokenising" else 0) in seen
    assert set(psutil.Process().children()) <= before
    assert not Path("runs").exists() and not list(cache_dir("tokens").iterdir()) + list(Path().rglob("*.part"))


def test_stop_ends_a_runaway_template():
    stop = threading.Event()
    endless = "{% set r = range(99999) %}{% for a in r %}{% for b in r %}{% endfor %}{% endfor %}"
    tokenizer = load_tokenizer(None, endless)
    threading.Timer(0.2, stop.set).start()
    with watch.watching(stop, print), pytest.raises(StoppedError):
        tokenizer.reply_stop_id()


def plain_order(c, trained, usable):
    """The first release's way: every epoch is drawn and written out."""
    epochs = (np.random.default_rng([c.seed, 2, n]).permutation(trained) if c.shuffle else trained for n in range(99))
    drawn = np.concatenate(list(epochs)).tolist()
    if c.max_steps:
        return [n for n in drawn if n in usable][: c.max_steps * c.pairs_per_step]
    return [n for n in drawn[: round(c.num_train_epochs * len(trained))] if n in usable]


@pytest.mark.parametrize("shuffle", [True, False])
@pytest.mark.parametrize(
    "length",
    [{"max_steps": 3}, {"max_steps": 27}, {"max_steps": 70}, {"num_train_epochs": 0.3}, {"num_train_epochs": 2.5}],
    ids=str,
)
def test_the_order_is_that_of_epochs_written_out(length, shuffle):
    run = prepared(shuffle=shuffle, **length)
    steps = run.schedule
    taken = np.concatenate([steps.step(number) for number in range(1, steps.steps + 1)])
    expected = plain_order(run.config, Inputs().split(run.config).trained, {n for n in range(250) if n % 7})
    assert [run.pairs[index].origin for index in taken] == [f"pairs.jsonl:{n + 1}" for n in expected]
    for count in (1, 3, 2):  # the hash goes on from the last, or begins again
        parts = [np.append(part, -1) for index in taken[: 8 * count] for part in steps.examples[index].parts]
        assert steps.hash_of(count) == hashlib.sha256(np.concatenate(parts).tobytes()).hexdigest()[:16]


def test_long_runs_are_told_apart_by_their_tokens(monkeypatch):
    monkeypatch.setattr(schedule, "MOST_HASHED", 10)
    first, again, longer, cut = (
        prepared(**{"max_steps": 10**7 - 1} | changes)
        for changes in ({}, {"eval_steps": 5}, {"max_steps": 10**7}, {"max_seq_len": 50})
    )
    assert len(longer.schedule.step(10**7)) == 8
    assert first.mathematics() == again.mathematics()
    assert len({run.mathematics()["data"] for run in (first, longer, cut)}) == 3


def test_the_byte_tokenizers_shortcut_is_exact():
    backend = load_tokenizer(None).backend
    pieces = ["<|bos|>", "<|assistant|>", "<|", "user|>", "<0x41>", " ", "\n", "é", "😀", "a", "\0"]
    for draw in np.random.default_rng(0).integers(len(pieces), size=(300, 6)):
        text = "".join(pieces[index] for index in draw)
        assert byte_ids(text) == backend.encode(text, add_special_tokens=False).ids


def test_two_studies_at_once_do_the_work_once(as_large, monkeypatch):
    as_large()
    made = []
    each = helpers.each
    monkeypatch.setattr(helpers, "each", lambda function, *rest: made.append(function) or each(function, *rest))
    with ThreadPoolExecutor() as threads:
        first, second = threads.map(lambda _: read.read_pairs("pairs.jsonl"), range(2))
    assert len(made) == 1 and list(first.pairs) == list(second.pairs)
