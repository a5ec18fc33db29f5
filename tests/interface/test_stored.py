"""What a release has pickled opens as the same objects."""

import io
import pickle
from pathlib import Path

from tests.interface import stored


def contents(value):
    pickler = pickle.Pickler(file := io.BytesIO())
    pickler.fast = True  # With no memo, it does not matter which strings happen to be shared.
    pickler.dump(value)
    return type(value), file.getvalue()


def test_pickles_of_the_first_release(comm):
    opened = pickle.loads(Path(__file__).with_name("stored-0.1.0.pickle").read_bytes())
    assert list(map(contents, opened)) == list(map(contents, stored.objects(comm)))
