"""What a release has pickled opens as the same objects."""

import io
import pickle
import pkgutil
from pathlib import Path

import pytest

import rankmesh as rm
from tests.interface import stored


def contents(value):
    pickler = pickle.Pickler(file := io.BytesIO())
    pickler.fast = True  # With no memo, it does not matter which strings happen to be shared.
    pickler.dump(value)
    return type(value), file.getvalue()


def test_pickles_of_the_first_release(comm):
    opened = pickle.loads(Path(__file__).with_name("stored-0.1.0.pickle").read_bytes())
    assert list(map(contents, opened)) == list(map(contents, stored.objects(comm)))


def find_class(module, name):
    return pickle.loads(f"c{module}\n{name}\n.".encode())


def test_each_class_of_the_first_release_is_where_its_pickles_look():
    pytest.importorskip("torch")
    for line in Path(__file__).with_name("classes-0.1.0.txt").read_text().splitlines():
        public_name, module, name = line.split()
        assert find_class(module, name) is pkgutil.resolve_name(public_name), line


def test_moved_modules_give_their_functions_and_errors():
    assert find_class("rankmesh.runtime.launch", "launch") is rm.launch
    assert issubclass(find_class("rankmesh.MPI.request_activity", "Misfit"), rm.MismatchError)
    with pytest.raises(ModuleNotFoundError):
        find_class("rankmesh.runtime.nothing", "launch")
