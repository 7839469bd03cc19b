"""Each example runs for a few steps, started as a user would start it."""

import codecs
import math

import numpy as np
import pytest
from project.launching import numbers_after, output_of, usage_error_of

pytestmark = pytest.mark.sampled(4)
SMALL = ["--steps=40", "--hidden=32", "--batch-size=32"]
VERSE = "Über den Fluß, über die Brücke,\ngeht eine Katze zur Mühle zurück.\n" * 30


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_mlp_learns_the_digits(dtype):
    output = output_of("train_mlp.py", *SMALL, "--learning-rate=0.02", f"--dtype={dtype}")
    assert numbers_after("->", output)[0] < numbers_after("loss", output)[0] / 2
    assert numbers_after("accuracy", output)[0] > 70


@pytest.mark.parametrize(("cell", "dtype"), [("lstm", "bfloat16"), ("gru", "float32")])
def test_character_model_learns_the_python_reference(cell, dtype):
    output = output_of("train_lstm.py", *SMALL, f"--cell={cell}", f"--dtype={dtype}")
    assert numbers_after("bits per character", output)[0] < 4.5  # Guessing takes 6.7.


def test_character_model_learns_a_file_saved_on_windows(tmp_path):
    path = tmp_path / "verse.txt"
    path.write_bytes(codecs.BOM_UTF8 + VERSE.replace("\n", "\r\n").encode())
    output = output_of("train_lstm.py", *SMALL, "--cell=rnn", "--learning-rate=0.03", f"--text={path}")
    assert f"{len(VERSE):,} characters of {len(set(VERSE))} kinds" in output
    assert numbers_after("bits per character", output)[0] < math.log2(len(set(VERSE))) / 4
    assert "Katze zur Mühle" in output


@pytest.mark.slow
def test_gpt_learns_as_it_does_without_the_one_line(tmp_path):
    (text := tmp_path / "verse.txt").write_text(VERSE, encoding="utf-8")
    flags = ["--steps=60", "--hidden=32", "--layers=1", "--window=48", "--learning-rate=0.02", "--sample-length=200"]
    output = output_of("train_gpt.py", *flags, f"--text={text}", "--compare", f"--plot={tmp_path / 'loss.png'}")
    as_written, accelerated = numbers_after("bits per character", output)
    assert accelerated == pytest.approx(as_written, abs=0.02) and accelerated < math.log2(len(set(VERSE))) / 4
    assert "Katze zur Mühle" in output
    assert (tmp_path / "loss.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("content", "cause"),
    [(None, "No such file"), (VERSE.encode("latin-1"), "not UTF-8"), (b"", "is empty"), (b"Hello.", "too short")],
    ids=["missing", "latin-1", "empty", "short"],
)
def test_unusable_text_is_named_with_the_cause(tmp_path, content, cause):
    path = tmp_path / "input.txt"
    if content is not None:
        path.write_bytes(content)
    message = usage_error_of("train_lstm.py", f"--text={path}")
    assert str(path) in message
    assert cause in message


@pytest.mark.slow
def test_two_processes_reach_the_weights_of_one(tmp_path):
    for count in (1, 2):
        flags = ["--steps=8", "--hidden=32", "--batch-size=32", "--learning-rate=0.05", f"--processes={count}"]
        output = output_of("train_distributed.py", *flags, f"--save={tmp_path / f'{count}.weights'}")
        assert numbers_after("->", output)[0] < numbers_after("loss", output)[0]
    with np.load(tmp_path / "1.weights") as one, np.load(tmp_path / "2.weights") as two:
        assert one.files == two.files
        assert {"params/hidden/0/kernel", "statistics/0/var"} <= set(one.files)
        for name in one.files:
            np.testing.assert_allclose(two[name], one[name], rtol=1e-4, atol=1e-5, equal_nan=False, err_msg=name)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--processes=3", "--batch-size=32"], "not a multiple"),
        (["--process-id=1"], "--coordinator"),
        (["--coordinator=127.0.0.1:abc"], "must be HOST:PORT"),
        (["--seed=-1"], "--seed: must be from 0"),
        (["--learning-rate=nan"], "--learning-rate: must be positive"),
    ],
)
def test_bad_flags_are_refused(flags, cause):
    assert cause in usage_error_of("train_distributed.py", *flags)


@pytest.mark.parametrize("script", ["train_resnet.py", "quantize_mlp.py", "train_ppo.py", "train_distributed.py"])
def test_the_long_examples_start(script):
    assert numbers_after("->", output_of(script, "--steps=3", "--hidden=8", "--batch-size=8"))


@pytest.mark.parametrize("script", ["train_linen.py", "train_nnx.py"])
def test_drop_in_layers_learn_as_stock_flax_does(tmp_path, script):
    plot = tmp_path / "loss.png"
    output = output_of(script, *SMALL, "--compare", f"--plot={plot}")
    stock_first, our_first = numbers_after("loss", output)
    stock_last, our_last = numbers_after("->", output)
    assert our_first == pytest.approx(stock_first, abs=0.002)
    assert our_last == pytest.approx(stock_last, rel=0.05)
    assert our_last < 0.8 * our_first
    assert output.count("ms per step") == 2
    assert plot.read_bytes().startswith(b"\x89PNG")


@pytest.mark.slow
def test_resnet_learns_the_digits():
    output = output_of("train_resnet.py", "--steps=60", "--hidden=8", "--batch-size=32", "--learning-rate=0.03")
    assert numbers_after("accuracy", output)[0] > 70


@pytest.mark.slow
def test_resnet_learns_as_well_with_winograd_as_without():
    fast, exact = (numbers_after("accuracy", output_of("train_resnet.py", *flags))[0] for flags in ([], ["--exact"]))
    assert min(fast, exact) > 97 and abs(fast - exact) < 1


@pytest.mark.slow
def test_int8_loses_under_one_point():
    output = output_of("quantize_mlp.py", "--steps=150", "--hidden=64")
    float32_accuracy, int8_accuracy = numbers_after("accuracy", output)
    assert float32_accuracy > 85
    assert int8_accuracy > float32_accuracy - 1


@pytest.mark.slow
def test_ppo_learns_to_remember_with_and_without_the_one_line(tmp_path):
    flags = ["--steps=20", "--hidden=32", "--batch-size=16", "--learning-rate=0.01", "--compare"]
    output = output_of("train_ppo.py", *flags, f"--plot={tmp_path / 'return.png'}")
    as_written, accelerated = numbers_after("return", output)
    assert as_written == accelerated < 0.4
    assert min(numbers_after("->", output)) > 0.8
    assert (tmp_path / "return.png").read_bytes().startswith(b"\x89PNG")
