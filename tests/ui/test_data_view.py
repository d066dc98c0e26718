"""The DataView shows where pairs are cut, and hands on the settings that it shows."""

import json
from pathlib import Path

import nbformat
import pytest

import workbench as wb
from taken import copied, exported_page, exported_table
from workbench.data.read import read_pairs
from workbench.data.tokens import load_tokenizer
from workbench.ui import DataView

TURNS = [{"role": role, "content": f"{role} says {n}"} for n in range(3) for role in ("user", "assistant")]
PAIRS = [
    {"prompt": "Short?", "chosen": "Yes.", "rejected": "No."},
    {"prompt": "Why?", "chosen": "Because " * 30 + "<b>end", "rejected": "No."},
    {"prompt": "First " + "middle " * 30 + "last?", "chosen": "Yes.", "rejected": "No."},
    {"prompt": [*TURNS, {"role": "user", "content": "And now?"}], "chosen": "Yes.", "rejected": "No."},
]


def write(name, pairs):
    Path(name).write_text("\n".join(map(json.dumps, pairs)))
    return name


def drawn(view, **changes):
    view._form.update({name: [value] for name, value in changes.items()})
    assert view._drawing.wait(30)
    return view._summary.value


def test_the_cuts_are_those_of_the_tokens_that_are_trained_on():
    summary = wb.summarise_data(wb.Config(data=write("pairs.jsonl", PAIRS), max_seq_len=96))
    assert {cut.origin for cut in summary.cuts} == {f"pairs.jsonl:{line}" for line in (2, 3, 4)}
    assert sum(cut.lost for cut in summary.cuts) == summary.cut_tokens
    for pair in read_pairs("pairs.jsonl").pairs:
        found = load_tokenizer(None).tokenise(pair, 96, 48)
        ids = {"prompt": found.uncut.prompt, "chosen": found.uncut.chosen.ids, "rejected": found.uncut.rejected.ids}
        for cut in summary.cuts:
            if cut.origin == pair.origin:
                del ids[cut.part][cut.start : cut.start + cut.lost]
        assert list(ids.values()) == [part.tolist() for part in found.example.parts]


def test_the_screen_the_code_and_the_files_follow_the_controls():
    view = DataView(wb.Config(data=write("first.jsonl", PAIRS[:1]), lora_rank=4))
    assert "<del>" not in drawn(view)
    screen = drawn(view, data=write("second.jsonl", PAIRS), max_seq_len=96)
    assert view.config == wb.Config(data="second.jsonl", max_seq_len=96, lora_rank=4)
    assert "3 of 4" in screen and "second.jsonl:3" in screen and "&lt;b&gt;end" in screen and "<b>end" not in screen

    summary = copied(view)["summary"]
    assert f"{summary.cut_tokens} tokens in all" in screen
    assert exported_table(view)["lost"].tolist() == [cut.lost for cut in summary.cuts]
    assert screen in exported_page(view) and screen in view._snapshot.html

    assert "secnd.jsonl" in drawn(view, data="secnd.jsonl")
    assert view._takeaways.export_csv.disabled and view._snapshot.html == ""
    assert [field.name for field in view._fields if "bench-wrong" in field._dom_classes] == ["data"]
    assert "leaves no room" in drawn(view, data="second.jsonl", max_prompt_len=96)  # as a run would say


def test_a_second_chip_replaces_the_first_and_two_typed_values_are_refused():
    view = DataView(wb.Config(chat_template="auto"))
    next(field for field in view._fields if field.name == "chat_template")._chips["'none'"].value = True
    assert view.config.chat_template == "none"
    view._form.update({"max_seq_len": [64, 128]})
    with pytest.raises(wb.InputError, match="one value of each"):
        _ = view.config


def cells_of_notebook_05(file):
    notebook = nbformat.read(Path(__file__).parents[2] / "notebooks" / "05_from_file_to_weights.ipynb", as_version=4)
    sources = [cell.source for cell in notebook.cells if cell.cell_type == "code"]
    first = (
        sources[0]
        .replace("FILE = None", f"FILE = {file!r}")
        .replace("HuggingFaceTB/SmolLM2-135M-Instruct", "tiny-dense")
    )
    return [first, *sources[1:]]


def test_the_notebook_trains_on_nothing_if_its_file_is_mistyped():
    look, train, *_ = cells_of_notebook_05("my_piars.csv")
    variables = {}
    exec(look, variables)
    with pytest.raises(wb.InputError, match=r"my_piars\.csv"):
        exec(train, variables)
    assert not list(Path().glob("*.csv"))


def test_the_notebook_trains_on_what_its_view_shows_and_keeps_earlier_weights():
    look, *others = cells_of_notebook_05(None)
    variables = {}
    exec(look, variables)
    exported = {}
    for changes in ({}, {"data": write("mine.jsonl", PAIRS * 3), "max_seq_len": 96}):
        drawn(variables["view"], **changes)
        for source in others:
            exec(source, variables)
        assert changes.items() <= variables["run"].config.items()
        weights = variables["weights"] / "model.safetensors"
        exported[weights] = weights.read_bytes()
    assert len(exported) == 2 and all(path.read_bytes() == content for path, content in exported.items())
