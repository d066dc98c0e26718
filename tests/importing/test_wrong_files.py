"""Any input gives a run that can be shown, or an InputError that names the file."""

import gzip
import json
import os
import re

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import workbench as wb
from importing import samples
from importing.samples import written

WRONG = {
    "it is empty": "",
    "it is not text": bytes(range(256)) * 20,
    "it is not a log of PaddleNLP": '{"prompt": "a", "chosen": "b", "rejected": "c"}\n',
    "output of nccl-tests": "#  size  count  type  redop  time  algbw  busbw\n",
    "ends before its first logged step": samples.paddle_start(world_size=2),
    "without any step or kernel": '{"traceEvents": []}',
    "breaks off before any step": '{"traceEvents": [{"ph": "X", ',
    "cannot read": gzip.compress(b"global_step: 1")[:10] + b"no gzip at all",
    "record 2 is not a router's call: rank": samples.router_trace().replace('1, "rank": 0', '1, "rank": "x"'),
}


@pytest.mark.parametrize("cause", WRONG)
def test_a_wrong_file_is_refused_by_name(cause, workbench):
    _, error = workbench("import", written("wrong.bin", WRONG[cause]), status=2)
    assert "wrong.bin" in error and cause in error


def test_paths_that_hold_nothing_to_read():
    written("folder/notes.txt", "a note")
    os.mkfifo("pipe")
    causes = {
        "gone.log": "gone.log does not exist",
        "folder": "holds no log or trace, but notes.txt",
        "pipe": "is a pipe",
    }
    for path, cause in [*causes.items(), ([], "is not a file"), (7, "is not a file"), ("a\0b", "does not exist")]:
        with pytest.raises(wb.InputError, match=cause):
            wb.import_run(path)


SAMPLES = [
    samples.paddle_log([9, 2, 3, 2, 3, 2], planned=9, world_size=2)
    + samples.paddle_evaluation(3)
    + samples.paddle_line(7, 5),
    samples.megatron_log([9.0, 2.0, 3.0], num_experts=8),
    samples.kineto_trace(),
    samples.paddle_trace(),
    samples.router_trace(steps=2, tokens=2),
]
ODD_VALUES = [
    "0",
    "-1",
    "1",
    "1e-320",
    "1e17",
    "1e400",
    "9" * 30,
    "nan",
    "null",
    "true",
    '""',
    "[]",
    "{}",
    '"[0, 0]"',
    "\n",
]
VALUE = re.compile(r'-?\d+\.?\d*|"[^"]*"')


@st.composite
def damaged(draw):
    text = draw(st.sampled_from(SAMPLES))
    for _ in range(draw(st.integers(0, 4))):
        value = draw(st.sampled_from(list(VALUE.finditer(text))))
        text = text[: value.start()] + draw(st.sampled_from(ODD_VALUES)) + text[value.end() :]
    content = draw(st.sampled_from([bytes, bytes, gzip.compress]))(text.encode())
    if draw(st.booleans()):
        start = draw(st.integers(0, len(content)))
        content = content[:start] + draw(st.binary(max_size=4)) + content[draw(st.integers(start, len(content))) :]
    return content


@pytest.mark.slow
@settings(max_examples=250, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
@given(st.lists(damaged(), min_size=1, max_size=2))
def test_damaged_files_give_a_run_or_an_input_error(contents):
    paths = [written(f"damaged{number}", content) for number, content in enumerate(contents)]
    try:
        study = wb.Study([wb.import_run(paths)])
    except wb.InputError as error:
        assert "damaged" in str(error)
        return
    assert json.dumps(study.to_dict(), allow_nan=False) and not re.search(r"\b(nan|inf)\b", str(study.findings()))
