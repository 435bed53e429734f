"""What the shim takes cloudpickle to do. A failure here means that a release has changed that."""

import io
import pickle
from types import FunctionType

import cloudpickle
import pytest

from rankrun._launcher.shims.function_state import add_class_globals, globals_in, in_namespace

SOURCE = """
WIDTH, UNUSED = 3, 4

def make():
    class Model:
        UNUSED = WIDTH
        size = UNUSED
    return Model.size
"""


@pytest.fixture
def make():
    namespace = {"__name__": "__main__"}
    exec(SOURCE, namespace)
    return namespace["make"]


def test_cloudpickle_still_overlooks_what_a_class_body_reads(make):
    """Once it no longer does, the shim can go."""
    with pytest.raises(NameError, match="WIDTH"):
        pickle.loads(cloudpickle.dumps(make))()


def test_the_added_globals_arrive_and_no_others(make):
    class Pickler(cloudpickle.CloudPickler):
        def reducer_override(self, item):
            reduced = super().reducer_override(item)
            if isinstance(item, FunctionType) and reduced is not NotImplemented:
                add_class_globals(item, reduced)
            return reduced

    Pickler(buffer := io.BytesIO()).dump(make)
    arrived = pickle.loads(buffer.getvalue())
    assert arrived() == 3
    assert "UNUSED" not in arrived.__globals__


def test_a_function_arrives_in_a_given_namespace_with_the_globals_that_were_chosen(make, monkeypatch):
    class Namespace:
        def __reduce__(self):
            return vars, (pickle,)

    class Pickler(cloudpickle.CloudPickler):
        def reducer_override(self, item):
            reduced = super().reducer_override(item)
            if item is make:
                globals_in(reduced)["WIDTH"] = 5
                return in_namespace(reduced, Namespace())
            return reduced

    monkeypatch.setattr(pickle, "WIDTH", 0, raising=False)
    Pickler(buffer := io.BytesIO()).dump(make)
    arrived = pickle.loads(buffer.getvalue())
    assert arrived.__globals__ is vars(pickle)
    assert (arrived(), pickle.WIDTH) == (5, 5)
