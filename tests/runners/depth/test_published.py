"""MNIST is identified by its test images, not by the names or the shapes of its files."""

import numpy as np
import pytest

from runners.depth import data, published
from runners.depth.datasets.idx import read_idx_directory
from tests.runners.depth.idx_files import make_idx_arrays, write_idx_files

STUDIES = ["layerdrop-small", "halfdrop-small"]


def write_with_test_images(directory, images):
    arrays = make_idx_arrays(test=len(images), shape=(28, 28))
    return str(write_idx_files(directory, [*arrays[:2], images, arrays[3]]))


@pytest.fixture
def mnist_test_images(real_data):
    return read_idx_directory(real_data / "mnist")[1].pixels


@pytest.mark.parametrize(
    "rows",
    [slice(None), slice(12), slice(5001, 5101), np.random.default_rng(0).permutation(10_000)[:1000]],
    ids=["whole", "first few", "a stretch", "shuffled tenth"],
)
def test_a_copy_of_mnists_test_images_is_declared(tmp_path, mnist_test_images, rows):
    assert (
        published.load(write_with_test_images(tmp_path, mnist_test_images[rows])).seen_before
        == published.SEEN_BEFORE
    )


def test_the_generic_idx_loader_does_not_declare_mnist_as_seen(real_data):
    assert data.idx(str(real_data / "mnist")).seen_before == ""


@pytest.mark.parametrize("study", STUDIES)
def test_the_studies_on_mnist_say_that_they_will_be_exploratory(lab, mnist_test_images, study):
    output = lab.ok(
        "plan", study, "--data", write_with_test_images(lab.directory / "any", mnist_test_images[:12])
    )
    assert published.SEEN_BEFORE in " ".join(output.split())


@pytest.mark.parametrize("study", STUDIES)
def test_other_images_in_files_like_mnists_are_not_declared(lab, study):
    directory = write_idx_files(lab.directory / "mnist", make_idx_arrays(shape=(28, 28)))
    assert "seen_before" not in lab.ok("plan", study, "--data", str(directory))
