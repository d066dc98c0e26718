"""Advice about preference data, tokenizers and chat templates."""

import ast
import gzip
import html
import json
import re
import shlex
import shutil
import zipfile
from pathlib import Path

import pytest

import workbench as wb
from advice.doing import PAIR, SMALL_MODEL, accepted, case, edit, suggested, write
from advice.sites import follows
from ui.handling import card, enter, field, unfolded
from workbench.data import containers, json_values, limits, read, shelf, tokenising
from workbench.data.read import read_pairs
from workbench.data.tokens import load_tokenizer
from workbench.runner.prepared import PreparedRun

NOT_ADVICE = [("data/summary.py", "with identical replies")]

ASKED, GOOD, BAD = PAIR.values()
LAYOUTS, VERDICTS, CONTAINERS = "data/layouts.py", "data/verdicts.py", "data/containers.py"


def assert_is_the_pair(data, columns=None):
    (pair,) = read_pairs(data, columns).pairs
    assert [turns[-1]["content"] for turns in (pair.prompt, pair.chosen, pair.rejected)] == [ASKED, GOOD, BAD]


def user(text, **more):
    return {"role": "user", "content": text, **more}


def system(text):
    return {"role": "system", "content": text}


def columns_in(message):
    return re.findall(r"columns=\{.*?\}", message)


# A record whose columns have the names that the advice uses as examples; `columns` so far; which example to take.
COLUMNS = [
    case(LAYOUTS, "If one column always", {"my_prompt": ASKED, "my_better": GOOD, "my_worse": BAD}, None, 0),
    case(LAYOUTS, "If one column always", {"question": ASKED, "my_better": GOOD, "my_worse": BAD}, None, 0),
    case(LAYOUTS, "If one column always", {"q": ASKED, "my_better": GOOD, "my_worse": BAD}, {"prompt": "q"}, 0),
    case(
        LAYOUTS,
        "If one column always",
        {"my_prompt": ASKED, "my_first": BAD, "my_second": GOOD, "my_column": "second"},
        None,
        1,
    ),
    case(LAYOUTS, "If it has another name", {"prompt": ASKED, "chosen": GOOD, "my_rejected": BAD}, None, 0),
    case(
        LAYOUTS, "If it has another name", {"my_prompt": ASKED, "good": GOOD, "my_rejected": BAD}, {"chosen": "good"}, 0
    ),
    case(
        LAYOUTS,
        "or start both replies",
        {"The Task": ASKED, "good": GOOD, "bad": BAD},
        {"chosen": "good", "rejected": "bad"},
        0,
    ),
    case(
        LAYOUTS,
        "does not end in an assistant",
        {"messages": [user(ASKED)], "my_column": GOOD, "rejected": BAD},
        None,
        0,
    ),
    case(
        LAYOUTS,
        "Name its column, as in {record.columns_with(prompt='my",
        {"my_column": ASKED, "answer_a": GOOD, "answer_b": BAD, "who": "a"},
        {"winner": "who"},
        0,
    ),
    case(
        VERDICTS,
        "nothing says whether",
        {"q": ASKED, "answer_a": BAD, "answer_b": GOOD, "my_column": "b"},
        {"prompt": "q"},
        0,
    ),
    case(
        VERDICTS,
        "nothing says whether",
        {"q": ASKED, "x": GOOD, "y": BAD},
        {"prompt": "q", "response_a": "x", "response_b": "y"},
        1,
    ),
    case(VERDICTS, "holds one reply", {"q": ASKED, "response": GOOD, "my_column": BAD}, {"prompt": "q"}, 0),
    case(VERDICTS, "nothing says which", {"q": ASKED, "answers": [BAD, GOOD], "my_column": [1, 2]}, {"prompt": "q"}, 0),
    case(VERDICTS, "nothing says which", {"prompt": ASKED, "answers": [BAD, GOOD], "my_column": [2, 1]}, None, 1),
    case(VERDICTS, "nothing says which", {"prompt": ASKED, "all": [GOOD, BAD]}, {"responses": "all"}, 2),
]


@pytest.mark.parametrize(("record", "columns", "which"), COLUMNS)
@follows("cli/options.py", "in double quotes")
def test_columns_in_python_a_shell_and_the_controls(told, workbench, record, columns, which):
    data = write("pairs.jsonl", [record])
    advice = columns_in(told(read_pairs, data, columns))[which]
    assert_is_the_pair(data, ast.literal_eval(advice.removeprefix("columns=")))

    given = ["--set", f"columns={json.dumps(columns)}"]
    shown = told.text(workbench("data", data, "--pairs", *given, status=2)[1])
    printed, _ = workbench("data", data, "--pairs", *shlex.split(f'--set "{columns_in(shown)[which]}"'))
    assert GOOD in json.dumps(json.loads(printed)["chosen"])

    controls = unfolded(wb.Config(data=data, columns=columns), groups=["model"])
    enter(field(controls, "columns"), columns_in(html.unescape(card(controls)))[which])
    assert "1 configuration will run" in card(controls)
    assert_is_the_pair(data, controls.config.columns)


@follows("data/read.py", "Write it as")
@follows("data/read.py", "suggest(key, KEYS)")
def test_columns_the_wrong_way_round_or_mistyped(told):
    data = write("pairs.jsonl", [{"q": ASKED, "good": GOOD, "rejected": BAD}])
    message = told(read_pairs, data, {"q": "prompt", "good": "chosen"})
    assert_is_the_pair(data, ast.literal_eval(re.search(r"Write it as (.*)\.", message)[1]))
    (key,) = suggested(told(read_pairs, data, {"promt": "q", "chosen": "good"}))
    assert_is_the_pair(data, {key: "q", "chosen": "good"})


LINE = json.dumps(PAIR)
TABLE = f"prompt,chosen,rejected\n{ASKED},{GOOD},{BAD}\n"
JUDGED = {"prompt": ASKED, "answer_a": GOOD, "answer_b": BAD}
SORTED = {"src": [ASKED], "response": [GOOD, BAD], "sort": [2, 1]}
REQUEST = {"messages": [user(ASKED)], "system": "Be brief."}

# A file, and the file after each way to follow the advice.
FILES = [
    case("data/columns.py", "only text can be", [PAIR | {"images": ["a.png"]}], [[PAIR]]),
    case(
        "data/columns.py",
        "only text can be",
        [PAIR | {"images": ["a.png"]}, PAIR | {"images": []}],
        [[PAIR | {"images": []}]],
    ),
    case("data/columns.py", "Rename one", [PAIR | {"Prompt": "x"}], [[PAIR | {"other": "x"}]]),
    case("data/json_values.py", "appears twice", LINE.replace("{", '{"prompt": "x", '), [LINE]),
    case("data/json_values.py", "remove the comma", LINE.replace("}", ",}"), [LINE]),
    case(
        CONTAINERS,
        "Put quotes",
        f"id,{TABLE}".replace("\nWhy", '\nx, "y",Why'),
        [f"id,{TABLE}".replace("\nWhy", '\n"x, ""y""",Why')],
    ),
    case(
        CONTAINERS,
        "Rename one",
        f"prompt,{TABLE}".replace("\nWhy", "\nx,Why"),
        [f"id,{TABLE}".replace("\nWhy", "\nx,Why")],
    ),
    case(CONTAINERS, "Git LFS", "version https://git-lfs.github.com/spec/v1\n", [LINE]),  # which is what a pull leaves
    case(
        LAYOUTS,
        "two different values",
        [PAIR | {"prompt": REQUEST, "system": "Be long."}],
        [[PAIR | {"prompt": REQUEST, "system": "Be brief."}]],
    ),
    case(
        LAYOUTS,
        "or start both replies",
        [{"task": ASKED, "chosen": GOOD, "rejected": BAD}],
        [
            [
                {
                    "chosen": [user(ASKED), {"role": "assistant", "content": GOOD}],
                    "rejected": [user(ASKED), {"role": "assistant", "content": BAD}],
                }
            ]
        ],
    ),
    case(
        LAYOUTS,
        "one turn more",
        [SORTED | {"tgt": ["Hello."]}],
        [[SORTED | {"tgt": []}], [SORTED | {"src": ["Hi.", ASKED], "tgt": ["Hello."]}]],
    ),
    case(
        "data/common.py",
        "the system column",
        [PAIR | {"prompt": [system("A"), user(ASKED)], "system": "B"}],
        [[PAIR | {"prompt": [system("A"), user(ASKED)]}], [PAIR | {"system": "B"}]],
    ),
    case(
        "data/messages.py",
        "Remove it, or the record",
        [PAIR | {"prompt": [user(ASKED, images=["a.png"])]}],
        [[PAIR | {"prompt": [user(ASKED)]}]],
    ),
    case("data/pairs.py", "half of a character", [PAIR | {"chosen": GOOD + "\ud83d"}], [[PAIR]]),
    case(
        VERDICTS,
        "which does not name",
        [JUDGED | {"winner": "mine"}],
        [[JUDGED | {"winner": "answer_a"}], [JUDGED | {"winner": "tie"}, PAIR]],
    ),
    case("text.py", "not valid UTF-8", bytes(range(128, 256)) * 4 + LINE.encode(), [LINE]),
    case("text.py", "is not text", b"\x00\x01\x00\x00\x02" * 99, [LINE]),
]


@pytest.mark.parametrize(("bad", "mended"), FILES)
def test_a_file(told, bad, mended):
    told(read_pairs, write("pairs.txt", bad))
    for number, content in enumerate(mended):
        assert_is_the_pair(write(f"mended-{number}.txt", content))


@follows(LAYOUTS, "or start both replies")
def test_replies_that_start_with_the_prompt(told):
    told(read_pairs, write("pairs.jsonl", [{"task": ASKED, "chosen": GOOD, "rejected": BAD}]))
    (pair,) = read_pairs(write("mended.jsonl", [{"chosen": f"{ASKED} {GOOD}", "rejected": f"{ASKED} {BAD}"}])).pairs
    assert pair.prompt[0]["content"] == ASKED


@follows("data/messages.py", "unknown role")
def test_an_unknown_role(told):
    def spoken_by(role):
        return write(f"{role}.jsonl", [PAIR | {"prompt": [{"role": role, "content": ASKED}]}])

    assert_is_the_pair(spoken_by(*suggested(told(read_pairs, spoken_by("usr")))))


@follows(CONTAINERS, "a workbook or a zip")
def test_an_archive(told):
    with zipfile.ZipFile("pairs.zip", "w") as archive:
        archive.writestr("sheet.csv", TABLE)
    told(read_pairs, "pairs.zip")
    shutil.unpack_archive("pairs.zip", "unpacked")
    assert_is_the_pair("unpacked")
    assert_is_the_pair("unpacked/sheet.csv")


@pytest.mark.parametrize(
    ("limit", "value"),
    [
        case("data/limits.py", "GiB. Split", "MAX_FILE", len(LINE) + 1),
        case("data/limits.py", "records. Split", "MAX_RECORDS", 1),
    ],
)
def test_a_file_that_is_too_large(limit, value, told, monkeypatch):
    for module in (containers, limits):
        monkeypatch.setattr(module, limit, value)
    told(read_pairs, write("pairs.jsonl", [PAIR, PAIR]))
    write("parts/1.jsonl", [PAIR]), write("parts/2.jsonl", [PAIR])
    assert len(read_pairs("parts")) == 2


@follows("data/limits.py", "without compression")
def test_a_file_that_unpacks_too_far(told, monkeypatch):
    monkeypatch.setattr(limits, "MAX_UNPACKED", 0)
    told(read_pairs, write("pairs.jsonl.gz", gzip.compress(json.dumps(PAIR).encode() * 2000)))
    assert len(read_pairs(write("pairs.jsonl", [PAIR] * 2000))) == 2000


@follows("data/json_values.py", "Write a record to a line")
def test_a_table_in_too_large_an_object(told, monkeypatch):
    monkeypatch.setattr(json_values, "MAX_COMMAS", 50)
    monkeypatch.setattr(json_values, "_BLOCK", 100)
    told(read_pairs, write("pairs.json", {"data": [PAIR] * 100}))
    assert len(read_pairs(write("pairs.json", [PAIR] * 100))) == 100


@follows("data/shelf.py", "a folder with room")
def test_a_full_cache(told, monkeypatch):
    monkeypatch.setattr(tokenising, "MANY_PAIRS", 0)
    save = shelf.save
    monkeypatch.setattr(
        shelf, "save", lambda path, *rest: save(path if "room" in path.parts else Path("/dev/full"), *rest)
    )
    config = wb.Config(model="tiny-dense", max_steps=1, max_seq_len=777)
    told(accepted, config)
    monkeypatch.setenv("WORKBENCH_CACHE", "room")
    accepted(config)


@follows("data/read.py", "Give a file")
def test_data_that_is_not_there(told, monkeypatch):
    import datasets

    told(read_pairs, "absent.jsonl")
    monkeypatch.setattr(datasets, "load_dataset", lambda name, split: [PAIR])
    for source in (write("folder/pairs.jsonl", [PAIR]), "folder", "owner/name"):
        assert_is_the_pair(source)
    read._read_named.cache_clear()
    assert len(read_pairs("builtin")) > 1


# ---- Templates and tokenizers

FILES_OF_TOKENIZER = "data/tokenizer_files.py"
TEMPLATE = "{% for m in messages %}{{ m.thinking }}{{ m.content }}{{ eos_token }}{% endfor %}"


def thinking(text):
    return [{"role": "assistant", "content": GOOD, "thinking": text}]


@follows("data/review.py", "Put what differs")
def test_replies_that_differ_in_what_the_template_drops(told):
    settings = {"data": [PAIR | {"chosen": thinking("Hm."), "rejected": thinking("Oh.")}]}
    told(accepted, settings)
    accepted(settings | {"chat_template": TEMPLATE})
    accepted({"data": [PAIR | {"chosen": f"Hm. {GOOD}", "rejected": f"Oh. {GOOD}"}]})


@pytest.mark.parametrize(
    "template",
    [
        case("data/spans.py", "Use another", "{{ messages[-1].content }}"),
        case(FILES_OF_TOKENIZER, "an existing file or Jinja", "llama3"),
        case(FILES_OF_TOKENIZER, "no default chat template", "named.json"),
    ],
)
def test_another_template(told, template):
    write("named.json", {"chat_template": [{"name": "rag", "template": TEMPLATE}]})
    told(accepted, {"chat_template": template})
    for other in ("auto", "none", write("mine.jinja", TEMPLATE), TEMPLATE):
        accepted({"chat_template": other})


@follows(FILES_OF_TOKENIZER, "no default chat template")
def test_a_model_with_no_default_template(told):
    shutil.copytree(SMALL_MODEL, "model")
    edit("model/tokenizer_config.json", chat_template=[{"name": "rag", "template": TEMPLATE}])
    told(accepted, {"model": "model"})
    accepted({"model": "model", "chat_template": TEMPLATE})


@pytest.mark.parametrize(
    "template",
    [
        case("data/tokens.py", "with no chat template", "none"),
        case("data/tokens.py", "does not end a reply", "{% for m in messages %}{{ m.content }}{% endfor %}"),
    ],
)
def test_a_tokenizer_with_no_end(told, template):
    shutil.copytree(SMALL_MODEL, "model")
    edit("model/tokenizer_config.json", eos_token=None)
    edit("model/config.json", eos_token_id=None)
    told(accepted, {"model": "model", "chat_template": template})
    edit("model/tokenizer_config.json", eos_token="<|eos|>")
    accepted({"model": "model", "chat_template": template})


@follows("data/tokens.py", "at least 3 tokens")
@follows("data/tokens.py", "at least 1 token")
def test_limits_that_hold_nothing(told):
    encode, (pair,) = load_tokenizer(None, "auto").encode, read_pairs(write("pairs.jsonl", [PAIR])).pairs
    told(encode, pair, 2, 1)
    told(encode, pair, 3, 0)
    example = encode(pair, 3, 1)
    assert list(map(len, (example.prompt, example.chosen, example.rejected))) == [1, 1, 1]


@follows("data/chat.py", "looks already templated")
def test_text_that_looks_templated(told):
    def notices(**settings):
        return " ".join(PreparedRun(accepted(settings)).notices())

    marked = [PAIR | {"prompt": f"<|assistant|>Hello.<|eos|>{ASKED}"}]
    told.text(notices(data=marked))
    assert notices(data=marked, chat_template="none") == notices(data=[PAIR]) == ""
