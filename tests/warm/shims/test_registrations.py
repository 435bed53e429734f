"""torch still refuses a second registration, and accepts it once the shim has taken the first back."""

import pytest


@pytest.mark.torch
def test_an_operator_can_be_defined_again(plain_torch):
    plain_torch.check("""
        import pytest
        from rankrun._warm.shims import registrations

        def define(space, factor):
            library = torch.library.Library(space, "FRAGMENT")
            library.define("scale(Tensor x) -> Tensor")
            library.impl("scale", lambda x: x * factor, "CPU")
            return library

        held = [define("earlier", 5)]
        before = registrations.finalizers()
        held.append(define("guessed", 2))
        made = [one for one in registrations.finalizers() if one not in before]
        with pytest.raises(RuntimeError, match="multiple times"):
            define("guessed", 3)
        registrations.take_back(made)
        held.append(define("guessed", 3))
        assert torch.ops.guessed.scale(torch.ones(1)) == 3 and torch.ops.earlier.scale(torch.ones(1)) == 5
    """)


@pytest.mark.torch
@pytest.mark.torch_from((2, 10), "this torch has no opaque types")
def test_an_opaque_type_can_be_registered_again(plain_torch):
    plain_torch.check("""
        import pytest
        from rankrun._warm.shims import registrations

        torch._C._register_opaque_type("guessed.Handle")
        with pytest.raises(RuntimeError, match="already registered"):
            torch._C._register_opaque_type("guessed.Handle")
        registrations.take_back([])
        for name in ("guessed.Handle", "guessed.Another"):
            torch._C._register_opaque_type(name)
            assert torch._C._is_opaque_type_registered(name)
    """)


def test_other_finalizers_are_listed_and_left_alone(cli):
    code = """
import os, tempfile
from rankrun._warm.shims import registrations
before = registrations.finalizers()
folder = tempfile.TemporaryDirectory()
[made] = [one for one in registrations.finalizers() if one not in before]
registrations.take_back([made])
assert made.alive and os.path.isdir(folder.name)
"""
    cli.python("-c", code).ok()


@pytest.mark.torch
def test_an_addition_to_an_older_library_or_operator_is_taken_back_alone(plain_torch):
    plain_torch.check("""
        from rankrun._warm.shims import registrations

        library = torch.library.Library("older", "DEF")
        library.define("kept(Tensor x) -> Tensor")
        library.impl("kept", lambda x: x * 5, "CPU")

        def add(factor):
            library.define("added(Tensor x) -> Tensor")
            library.impl("added", lambda x: x * factor, "CPU")
            torch.ops.older.kept.default.py_impl(torch._C.DispatchKey.Meta)(lambda x: x)

        before = registrations.finalizers()
        with registrations.kept_apart():
            add(2)
        assert torch.ops.older.added(torch.ones(1)) == 2
        registrations.take_back([one for one in registrations.finalizers() if one not in before])
        add(3)
        assert torch.ops.older.added(torch.ones(1)) == 3 and torch.ops.older.kept(torch.ones(1)) == 5
    """)
