"""Random programs of settings, imports and effects do the same warm as cold, also after an edit.

To try more of them: RANKRUN_TEST_SEEDS=500 pytest tests/warm/test_generated_programs.py
"""

import os
import random

import pytest
from support.warm_and_cold import EFFECT, HEAVY, project

__all__ = ["project"]

SEEDS, QUICK_SEEDS = int(os.environ.get("RANKRUN_TEST_SEEDS", "20")), 3
LIBRARIES = ["liba", "libb", "libc", "libd"]
KEYS = ["LIB_A", "LIB_B", "OTHER"]

# {lib} is a library, and in a library an earlier one.
IN_A_LIBRARY = [
    *["SEEN.append(os.environ.get('{key}'))"] * 4,
    *["import {lib}; SEEN.append(repr({lib}.SEEN))"] * 3,
    "import {lib}; SEEN.append({lib}.MODE)",
    "import {lib}; {lib}.REGISTRY[__name__] = 1",
    "os.environ['{key}'] = __name__",
    "os.environ.setdefault('{key}', __name__)",
    "SEEN.append(os.environ['RANK'])",
    "SEEN.append(os.getcwd())",
    "SEEN.append(sys.argv[1:])",
    "print(__name__, 'is loading')",
    "import warnings; warnings.warn(__name__)",
    "import logging; logging.getLogger(__name__).info('loading')",
    "import atexit; atexit.register(print, __name__, 'ends')",
    "import threading; threading.Thread(target=threading.Event().wait, daemon=True).start()",
    "try: import optional; SEEN.append('optional')\nexcept ImportError: pass",
]
IN_THE_PROGRAM = [
    *["import {lib}"] * 4,
    *[EFFECT] * 3,
    "os.environ['{key}'] = '{number}'",
    "os.environ['{key}'] = os.environ['LOCAL_RANK']",
    "os.environ['{key}'] = str(sys.argv[1:])",
    "import collections; collections.ChainMap(os.environ)['{key}'] = '{number}'",
    "os.environ.pop('{key}', None)",
    "print([os.environ.get(key) for key in {keys}])",
    "import {lib}; {lib}.MODE = {number}",
    "import {lib}; print({lib}.REGISTRY)",
    "os.makedirs('inner', exist_ok=True); os.chdir('inner')",
    "sys.path.append(sys.path[0] + '/vendor')",
    "sys.argv.append('{number}')",
    "sys.modules['optional'] = os",
    "import warnings; warnings.simplefilter('ignore')",
    "import logging; logging.basicConfig(level='INFO')",
]
CONDITIONS = [*[""] * 6, "if os.environ['RANK'] == '1': ", "if 'flag' in sys.argv: "]
ENDING = f"""
for name in {LIBRARIES}:
    if module := sys.modules.get(name):
        print(name, module.SEEN, module.REGISTRY)
print([os.environ.get(key) for key in {KEYS}])
"""


def line(chance, choices, libraries):
    choices = [it for it in choices if libraries or "{lib}" not in it]
    values = {"lib": chance.choice(libraries or [""]), "key": chance.choice(KEYS), "keys": KEYS}
    return chance.choice(choices).format(number=chance.randrange(3), **values)


def statement(chance):
    text = line(chance, IN_THE_PROGRAM, LIBRARIES)
    return text if text == EFFECT else chance.choice(CONDITIONS) + text


@pytest.mark.parametrize(
    "seed", [pytest.param(seed, marks=[pytest.mark.slow] * (seed >= QUICK_SEEDS)) for seed in range(SEEDS)]
)
def test_warm_equals_cold(project, request, seed):
    chance = random.Random(seed)
    project.write("app/vendor/optional.py", "")
    for index, name in enumerate(LIBRARIES):
        lines = [line(chance, IN_A_LIBRARY, LIBRARIES[:index]) for _ in range(chance.randint(1, 4))]
        source = "\n".join(["SEEN, REGISTRY, MODE = [], {}, None", *lines])
        project.library(name, source, seconds=chance.choice([0, HEAVY, HEAVY]))
    program = [statement(chance) for _ in range(chance.randint(2, 7))]
    for name in chance.sample(LIBRARIES, 3):
        program.insert(chance.randint(len(program) // 2, len(program)), f"import {name}")
    options = chance.choice([[], [], ["--keep-warm", 120]])
    if options:
        request.addfinalizer(project.stop_kept)

    project.program(*program, ENDING)
    project.compare(runs=chance.randint(1, 2), options=options)

    program.insert(chance.randrange(len(program)), statement(chance))
    moved = program.pop(chance.randrange(len(program)))
    if chance.random() < 0.7:
        program.insert(chance.randrange(len(program)), moved)
    project.program(*program, ENDING)
    project.compare(*chance.choice([[], ["flag"]]), runs=1, options=options)
