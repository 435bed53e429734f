"""Paths into the project, wherever they stand."""

import json
import pickle
import random

import pytest

from rankrun._shipping.relocation import Relocation, with_texts

ROOT, COPY = "/me/pröj (1)", r"/state/c\1"
LEAD = Relocation([ROOT, "/alias"], COPY, [".venv"])


@pytest.mark.parametrize(
    "text",
    ["%", "%/a", "--out=%/a", "%/src:%/lib", "-I%", "x=[%/a,%]", "cat '%/a' >%/b", "file://%/a", "%/.venv2"],
)
def test_a_path_leads_to_the_copy_and_back(text):
    assert LEAD(text.replace("%", ROOT)) == LEAD(text.replace("%", "/alias")) == text.replace("%", COPY)
    assert LEAD.back(text.replace("%", COPY)) == text.replace("%", ROOT)
    assert json.loads(LEAD.in_json(json.dumps({"k": [text.replace("%", ROOT)]}))) == {
        "k": [text.replace("%", COPY)]
    }


@pytest.mark.parametrize(
    "text", ["%2/a", "%-old", "%/../sibling", "/mnt%/a", "https://host%", "%/.venv/bin:/bin"]
)
def test_another_path_stays(text):
    assert LEAD(text.replace("%", ROOT)) == text.replace("%", ROOT)


def test_a_copy_inside_the_project():
    lead = Relocation(["/home/me"], "/home/me/.local/copy")
    assert lead(lead("/home/me/a")) == "/home/me/.local/copy/a"
    assert lead.back("/home/me/.local/copy/a") == "/home/me/a"


@pytest.mark.parametrize("seed", range(30))
def test_a_pickle_changes_in_its_paths_alone(seed):
    chance = random.Random(seed)
    leaves = [ROOT, f"{ROOT}/{'a' * 300}", f"see {ROOT}", pickle.dumps(ROOT), "x" * 70_000, "\udc80", 7, None]

    def value(depth):
        if not depth or chance.random() < 0.3:
            return chance.choice(leaves)
        items = [value(depth - 1) for _ in range(chance.randrange(5))]
        return chance.choice([items, dict(zip((ROOT, "b", "c"), items, strict=False))])

    original = value(4)
    data = LEAD.in_pickle(pickle.dumps(original, chance.choice([3, 4, 5])) + (second := pickle.dumps(ROOT)))
    assert pickle.loads(data) == with_texts(
        original, lambda text: LEAD(text) if text.startswith(ROOT) else text
    )
    assert data.endswith(second)
