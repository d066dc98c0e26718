import json

import numpy as np
import pytest

import workbench as wb
from support import finished
from workbench import protocol
from workbench.training.generation import next_token

PROMPTS = [
    "Where is the map?",
    "Hi",
    "",
    [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Why?"}],
]
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def ids(*arguments, **options):
    return wb.generate(*arguments, **{"max_new_tokens": 6, **options})["ids"].tolist()


@pytest.mark.slow
@pytest.mark.parametrize("settings", [{}, {"lora": True, "lora_experts": True, "ranks": 2, "learning_rate": 2e-2}])
def test_a_run_its_checkpoint_and_its_export_reply_alike(settings, workbench):
    run = finished(save_steps=3, **settings)
    replies = ids(run, PROMPTS)
    assert replies == ids(run.config["output_dir"], PROMPTS) == ids(wb.export(run, "export"), PROMPTS)
    assert replies != ids("tiny-moe", PROMPTS)
    out, _ = workbench("generate", "export", "Hi", "--max-new-tokens", "6", "--json")
    assert json.loads(out)[0]["ids"] == replies[1]


def test_a_reply_does_not_depend_on_the_other_prompts():
    prompts = [f"{'ab' * n}?" for n in range(10)]
    assert ids("tiny-moe", prompts) == [ids("tiny-moe", prompt)[0] for prompt in prompts]


def test_sampling_follows_its_seed():
    first, again, other = (ids("tiny-dense", ["Hi", "Hi"], temperature=1, seed=seed) for seed in (1, 1, 2))
    assert first == again != other and first[0] != first[1]
    assert ids("tiny-dense", "Hi", temperature=1, top_p=1e-6) == ids("tiny-dense", "Hi")


@pytest.mark.parametrize(
    ("temperature", "top_p", "expected"),
    [(1, 1, [0.1, 0.6, 0.3]), (0.5, 1, [1 / 46, 36 / 46, 9 / 46]), (1, 0.7, [0, 2 / 3, 1 / 3])],
)
def test_draws_have_the_models_chances(temperature, top_p, expected):
    random = np.random.default_rng(0)
    draws = [next_token(np.log([0.1, 0.6, 0.3]), protocol.Sampling(1, temperature, top_p), random) for _ in range(4000)]
    assert np.bincount(draws) / 4000 == pytest.approx(expected, abs=0.02)


def test_a_terminal_gets_escapes_as_text(workbench):
    out, _ = workbench("generate", "tiny-dense", "\x1b[2J", "--max-new-tokens", "1")
    assert out.startswith("> \\x1b[2J\n")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"prompts": []}, "is empty"),
        ({"prompts": ["a", None]}, "prompt 2 is a NoneType"),
        ({"prompts": [[{"role": "assistant", "content": "Hi"}]]}, "does not end in a turn to reply to"),
        ({"prompts": "\ud800"}, "half of a character"),
        ({"max_new_tokens": 0}, "max_new_tokens=0"),
        ({"temperature": float("nan")}, "temperature=nan"),
        ({"temperature": 1, "top_p": 0}, "top_p=0"),
        ({"source": 3}, "generate takes one Run"),
        ({"source": "."}, "holds no checkpoint"),
        ({"source": "tiny-dens"}, "tiny-dense"),
        ({"device": "gpu"}, "paddlepaddle-gpu"),
    ],
)
def test_bad_input(arguments, message):
    with pytest.raises(wb.InputError, match=message):
        wb.generate(**{"source": "tiny-dense", "prompts": "Hi"} | arguments)


@pytest.mark.peers
@pytest.mark.models
def test_smollm2_replies_as_in_transformers(in_transformers):
    prompts = [
        "What is the capital of France?", "Write a haiku about rain.", "Explain gravity to a child.", "Name three fruits.",
        "What is 12 + 30?", "How do I boil an egg?", "Translate 'good morning' into Spanish.", "Say hi.",
    ]  # fmt: skip
    table = wb.generate(SMOL, prompts, max_new_tokens=32)
    assert table["ids"].tolist() == json.loads(in_transformers("chat", SMOL, "32", *prompts))
    assert "Paris" in table["reply"][0] and table["finished"].any() and not table["finished"].all()
