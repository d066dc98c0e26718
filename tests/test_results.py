"""Studies: baselines, intervals, and the folder that they are kept in."""

import errno
import json
import os
import pickle
import random
import shutil

import numpy as np
import pytest
from scipy import stats

import workbench as wb
from support import finished
from workbench.results import store
from workbench.results.stored_tables import StoredTables


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    base = wb.Config(
        model="tiny-dense", max_steps=2, pairs_per_step=2, rounds=5, output_dir=tmp_path_factory.mktemp("study")
    )
    return wb.ablate(base, beta=[0.1, 0.5], recompute=[False, True])


@pytest.mark.slow
def test_each_row_is_compared_with_the_first_of_the_same_mathematics(study):
    assert [study.runs.index(row.baseline) for row in study.comparisons] == [0, 0, 2, 2]
    assert study.table()["parity"].tolist() == ["same"] * 4
    assert study.labels[1] == "beta=0.1, recompute on"
    assert [row.baseline for row in study.select(baseline=1).comparisons[:2]] == [study[1]] * 2
    lonely = study.select([0, 1, 2]).standalone().comparisons[2]
    assert (lonely.baseline, lonely.parity.verdict) == (study[0], "not comparable")


def test_rounds_are_shuffled_and_give_students_interval(study):
    assert len(study.rounds) == 5 and len({tuple(entry.timings) for entry in study.rounds}) > 1
    ratios = [
        np.log(np.mean(r.timings[study[0].id].seconds) / np.mean(r.timings[study[1].id].seconds)) for r in study.rounds
    ]
    test, found = stats.ttest_1samp(ratios, 0), study.comparisons[1].speedup
    assert (found.low, found.high, found.p_value) == pytest.approx((*np.exp(test.confidence_interval()), test.pvalue))


def test_runs_that_were_timed_apart_get_no_interval(study):
    both = study + finished(model="tiny-dense", max_steps=2, pairs_per_step=2, fused=False)
    assert len(both) == 5 and len(study + study) == 4
    assert (both.comparisons[4].parity.verdict, both.comparisons[4].speedup.low) == ("same", None)


def test_a_folder_that_cannot_be_written_is_output_dirs_fault(tmp_path):
    (tmp_path / "file").write_text("")
    with pytest.raises(wb.InputError, match="cannot write there") as refusal:
        store.check_writable(tmp_path / "file" / "study")
    assert refusal.value.field == "output_dir"


def test_a_saved_study_reopens_whole(study):
    assert wb.load(study.folder).to_dict() == study.to_dict()


def test_two_notebooks_share_a_folder():
    runs = [finished(model="tiny-dense", max_steps=1, output_dir="shared") for _ in range(2)]
    assert wb.load("shared").runs == runs


def test_a_damaged_file_is_named_and_the_rest_load(study, tmp_path):
    shutil.copytree(study.folder, "copy")
    rng, want = random.Random(0), study[1].to_dict()
    run_file, round_file = (
        tmp_path / "copy" / f"{study[1].id}.run.zip",
        next((tmp_path / "copy" / "rounds").iterdir()),
    )
    for file in (run_file, round_file):
        whole = file.read_bytes()
        for attempt in range(60):
            at = rng.randrange(len(whole)) if attempt % 3 else len(whole) - rng.randrange(1, 600)
            rest = whole[at + 1 :] if attempt % 4 else b""  # every fourth is cut short too
            file.write_bytes(whole[:at] + bytes([whole[at] ^ 1 << rng.randrange(8)]) + rest)
            loaded = wb.load("copy")
            if loaded.notices:
                assert file.name in loaded.notices[0] and len(loaded) == (3 if file == run_file else 4)
            else:  # the damage fell on something that holds no data
                assert loaded[1].to_dict() == want and loaded[1].stored_tables == study[1].stored_tables
                assert loaded.rounds == study.rounds
        file.write_bytes(whole)


def test_a_full_disk_gives_a_clear_error_and_harms_nothing(study, monkeypatch):
    shutil.copytree(study.folder, "copy")
    before = sorted(os.listdir("copy"))

    def full(_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match=r"could not write .*No space left"):
        store.write_run(wb.load("copy").folder, study[0])
    assert sorted(os.listdir("copy")) == before and len(wb.load("copy")) == 4


def test_editing_a_table_leaves_the_run_alone(study):
    steps, loss = study[0].steps, study[0].steps.loc[0, "loss"]
    steps.loc[0, "loss"] = -1.0
    assert study[0].steps.loc[0, "loss"] == loss > 0
    with pytest.raises(ValueError, match="read-only"):
        study[0].vectors("steps")["loss"][0] = -1.0


def test_a_large_table_is_held_small_and_comes_back_whole():
    table = json.dumps({"step": list(range(300_000))}).encode()
    tables = StoredTables()
    tables.add("steps", table)
    assert tables == {"steps": table} and len(pickle.dumps(tables)) < len(table) / 2
