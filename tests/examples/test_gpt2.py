import re
from pathlib import Path

import pytest

from examples import gpt2

# These download the model. test_small_gpt2.py needs none.
pytestmark = [pytest.mark.exhaustive, pytest.mark.xdist_group("gpt2")]

# Prompts and their continuations by openai-community/gpt2 in Hugging Face transformers 5.27.1 on
# PyTorch 2.13.0 (CPU, float32), from `model.generate(max_new_tokens=24, do_sample=False)`. At every
# step the best logit leads by more than 0.017, far more than the order of a sum can change.
# fmt: off
ORACLE = {
    "Alan Turing theorized that computers would one day": (
        [36235, 39141, 18765, 1143, 326, 9061, 561, 530, 1110],
        [307, 1498, 284, 8494, 262, 1917, 286, 703, 284, 8494, 257, 1917, 286, 257, 1948, 2099,
         13, 198, 198, 464, 2126, 373, 326, 9061],
    ),
    "Hello": (
        [15496],
        [11, 314, 1101, 7926, 11, 475, 314, 1101, 407, 1654, 611, 345, 821, 3910, 286, 428, 13,
         314, 1101, 407, 1654, 611, 345, 821],
    ),
    # This one ends at once, with the last word of the last rank's share of the vocabulary.
    "Thanks for reading, and see you next week!\n\nAdvertisements": (
        [9690, 329, 3555, 11, 290, 766, 345, 1306, 1285, 0, 198, 198, 14592],
        [50256],
    ),
}
# fmt: on


@pytest.fixture(scope="module")
def folder():
    from huggingface_hub import snapshot_download

    files = ["config.json", "tokenizer.json", "model.safetensors"]
    return Path(snapshot_download("openai-community/gpt2", allow_patterns=files))


@pytest.mark.ranks(1, 2, 3, 4)
def test_tokens_are_those_of_transformers(comm, folder):
    model = gpt2.GPT2(comm, folder, length=40)
    for prompt, continuation in ORACLE.values():
        assert list(model.generate(prompt, 24)) == continuation
    # GPT-2 has 124.4 million weights. Under a million (positions, norms, biases) are on all ranks.
    assert sum(weight.size for weight in model.weights.values()) < 124.4e6 / comm.size + 1e6


@pytest.mark.usefixtures("folder")
def test_the_script_finds_the_model_by_name(run_example):
    result = run_example("gpt2.py", 2, "--tokens", "6")
    assert result.returncode == 0, result.stderr
    text, speed = result.stdout.split("\n\n")
    assert text == "Alan Turing theorized that computers would one day be able to solve the problem"
    assert re.fullmatch(r"[\d.]+ tokens per second with tp=2\n", speed)


def test_the_script_takes_a_folder_and_a_single_token(run_example, folder):
    result = run_example("gpt2.py", 2, "--model", folder, "--prompt", "Hello", "--tokens", "1")
    assert (result.returncode, result.stdout) == (0, "Hello,\n"), result.stderr


@pytest.mark.parametrize(
    ("ranks", "arguments", "message"),
    [
        (5, [], "must divide the 12 heads, and 5 does not"),
        (2, ["--prompt", ""], "--prompt has 0 tokens; it needs from 1 to 1023"),
        (2, ["--prompt", " a" * 1024], "--prompt has 1024 tokens; it needs from 1 to 1023"),
        (2, ["--prompt", " a" * 1000], "--tokens is 40; this prompt leaves room for 1 to 24"),
        (2, ["--tokens", "0"], "--tokens is 0"),
    ],
    ids=["ranks", "empty prompt", "long prompt", "too many tokens", "no tokens"],
)
def test_bad_input_gets_one_clear_line(run_example, folder, ranks, arguments, message):
    result = run_example("gpt2.py", ranks, "--model", folder, *arguments)
    assert result.returncode == 1
    assert result.stderr.count(message) == 1
    assert "Traceback" not in result.stderr
