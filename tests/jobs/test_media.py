"""Images from text, answers about images, and transcripts."""

import re

import pytest
import tiny_pipelines


def assert_only_stock_changes(output):
    stock, ours = map(int, re.findall(r"(\d+) of \d+ \w+ change", output))
    assert stock > 0
    assert ours == 0


@pytest.mark.parametrize("make", [tiny_pipelines.stable_diffusion, tiny_pipelines.flux])
def test_an_image_is_the_same_alone_and_in_a_batch(output_of, tmp_path, make):
    make().save_pretrained(tmp_path / "pipeline")
    assert_only_stock_changes(output_of("text_to_image.py", tmp_path / "pipeline", 16, 3))


def test_an_answer_about_an_image_is_the_same_alone_and_in_a_batch(output_of):
    assert_only_stock_changes(output_of("describe_images.py"))


def test_a_transcript_is_the_same_alone_and_in_a_batch(output_of):
    assert_only_stock_changes(output_of("transcribe.py"))
