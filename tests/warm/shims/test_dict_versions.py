import sys
from collections import OrderedDict, defaultdict
from types import ModuleType

import pytest

from rankrun._warm.shims import dict_versions

pytestmark = pytest.mark.skipif(sys.version_info >= (3, 13), reason="its dicts are compared")


@pytest.mark.parametrize(
    ("holder", "change"),
    [
        ("table", "table['a'] = number"),
        ("table", "table.setdefault(number)"),
        ("table", "table.update(a=number)"),
        ("table", "del table[number]"),
        ("ordered", "ordered['a'] = number"),
        ("counts", "counts[number]"),
        ("vars(lib)", "lib.value = number"),
        ("vars(Kind)", "Kind.value = number"),
        ("vars(one)", "one.value = number"),
        ("globals()", "global value; value = number"),
    ],
)
def test_each_change_renews_the_tag_even_once_its_code_is_specialized(holder, change):
    scope = {"table": dict.fromkeys(range(1000, 1100)), "ordered": OrderedDict(), "counts": defaultdict(int)}
    scope["lib"] = ModuleType("lib")
    exec(f"class Kind: pass\none = Kind()\ndef change(number):\n {change}", scope)
    place, tags = dict_versions.place_of(eval(holder, scope)), set()
    for number in range(1000, 1100) if "del" in change else range(100):
        scope["change"](number)
        tags.update(dict_versions.read([place, place]))
    assert len(tags) == 100


def test_other_containers_have_no_tag():
    assert [dict_versions.place_of(it) for it in ([], set())] == [None, None]
