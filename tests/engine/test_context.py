"""What the data's rules decide holds on real ranks, and what they leave out is said wherever a run is shown."""

import html
import json

import numpy as np
import pytest
from typer.testing import CliRunner

import workbench as wb
from engine.test_layouts import LAYOUTS
from forecasting.test_bytes import assert_exact
from support import CASES, assert_one_rank_gradient, finished
from workbench import cli

WITH_CONTEXT = str(CASES / "c09_tool_output_in_reply.jsonl")


def test_only_the_assistants_tokens_are_scored():
    """A reply's score is the sum of its turns' scores, each as the only reply to all that precedes it."""
    table = wb.score(wb.Config(data=WITH_CONTEXT))
    assert table["chosen_tokens"].tolist() == [43, 43, 22]
    record = json.loads((CASES / WITH_CONTEXT).read_text().splitlines()[2])
    first, question, second = record["chosen"]
    turns = [
        record | {"chosen": [first]},
        record | {"prompt": [*record["prompt"], first, question], "chosen": [second]},
    ]
    assert table["chosen_logp"][2] == pytest.approx(wb.score(wb.Config(data=turns))["chosen_logp"].sum(), abs=1e-4)


@pytest.mark.parametrize(
    "layout", [{"ranks": 2, "share_prompt": False, "packing": False}, LAYOUTS["sequence+pipeline"]], ids=str
)
def test_context_under_other_layouts(layout):
    assert_one_rank_gradient(data=WITH_CONTEXT, loss_type="ipo", sft_loss_ratio=0.5, **layout)
    assert_exact(data=WITH_CONTEXT, **layout)


def test_the_stock_trainer_refuses_context():
    with pytest.raises(wb.ConfigError, match="would score the tool and user turns"):
        wb.run(wb.Config(model="tiny-dense", trainer="paddlenlp", data=WITH_CONTEXT))


@pytest.mark.parametrize(
    ("data", "warning"),
    [
        (WITH_CONTEXT, "in 3 pair(s), tool or user turns inside a reply"),
        ("c12_thinking_key.jsonl", "in 2 pair(s), the key 'thinking'"),
        ("c11_template_kwargs.jsonl", "in 2 pair(s), chat_template_kwargs"),
    ],
)
def test_a_launch_file_says_what_its_data_loses(data, warning):
    assert warning in "\n".join(wb.write_launch_file(wb.Config(model="tiny-dense", data=str(CASES / data)), "launch"))


def test_a_cut_leaves_the_system_turn_to_tell_two_pairs_apart():
    scores = wb.score(wb.Config(data=str(CASES / "c13_long_prompt.jsonl"), max_seq_len=96))["chosen_logp"]
    assert not np.isclose(*scores, rtol=0, atol=1e-4)


def test_what_is_left_out_is_shown_everywhere_with_its_line(tmp_path):
    plain = {"prompt": "Name a fruit.", "chosen": "A pear.", "rejected": "A brick."}
    thought = [{"role": "assistant", "content": "A pear.", "reasoning_content": "It is sweet."}]
    records = [plain, plain | {"<b>rater": "x"}, plain | {"chosen": thought}, plain | {"rejected": thought}]
    (tmp_path / "pairs.jsonl").write_text("\n".join(map(json.dumps, records)))
    config = wb.Config(data="pairs.jsonl", model="tiny-dense")
    run = finished(**config.given())
    screens = {
        "command": CliRunner().invoke(cli.app, ["data", "pairs.jsonl"]).output,
        "notices": " ".join(run.notices),
        "view": wb.ui.DataView(config)._read().html,
        "report": wb.Study([run]).report().read_text(),
    }
    for name, text in screens.items():
        assert name in ("command", "notices") or "<b>rater" not in text
        for said in ("'<b>rater' is not read", "drops the reasoning", "identical after templating"):
            assert said in html.unescape(text), (name, said)
        assert all(f"pairs.jsonl:{line}" in text for line in (2, 3, 4)), name
