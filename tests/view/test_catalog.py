"""The table of episodes: its filter language, sorting and histograms."""

import numpy as np
import pytest
from view.viewer_stores import surveyed, write_store

import rolloutstore as rs
from rolloutstore.view.catalog import histogram


@pytest.fixture(scope="module")
def catalog(tmp_path_factory):
    path = tmp_path_factory.mktemp("catalog") / "s"
    values = [
        {
            "task": "Pick up",
            "won": True,
            "seed": np.uint64(2**63 + 1),
            "gain": np.float16(0.1),
            "return": 7,
            "speed(m/s)": 2,
        },
        {"task": "reach", "won": False, "seed": np.uint64(2**63), "gain": np.float16(2), "goal": [1.0, 2.0]},
        {},
    ]
    with rs.Writer(path) as writer:
        for meta, reward in zip(values, (1, np.nan, 3), strict=True):
            writer.add({"reward": np.full((2, 2), reward, np.float16)}, meta=meta)
    return surveyed(rs.open(path))


@pytest.mark.parametrize(
    ("query", "ids"),
    [
        ("pick", [0]),
        ('task="Pick up"', [0]),
        ("task != reach", [0]),
        ("won = false", [1]),
        (f"won < {2**63}", [0, 1]),
        (f"seed > {2**63}", [0]),
        ("seed > -1 and gain >= 2", [1]),
        ("return = 7", [0]),
        ("return* = 12", [2]),
        ("", [0, 1, 2]),
        ("gain = 0.1", [0]),
        ("gain > 0.1", [1]),
        ("gain ≥ 2 AND won ≠ true", [1]),
        ("gain<=2&&won==false", [1]),
        ("id = 0 or id = 1 && won = false", [0, 1]),
        ("(id = 0 || id = 1) and won <> true", [1]),
        ("task = 'Pick up' OR task = “reach”", [0, 1]),
        ("not(won = true)", [1]),
        ("!(gain > 1) | id ≥ 2", [0, 2]),
        ("return* = nan", [1]),
        ("return* != 4 return* > −1", [2]),
        ("speed(m/s) > 1", [0]),
    ],
)
def test_filters(catalog, query, ids):
    assert catalog.page(query, "id", False, 0)["ids"] == ids


def test_missing_values_sort_last(catalog):
    for name, ids in {"gain": [1, 0, 2], "won": [0, 1, 2], "task": [1, 0, 2], "return*": [2, 0, 1]}.items():
        assert catalog.page("", name, True, 0)["ids"] == ids


@pytest.mark.parametrize("values", [[1.0, 1.0], [-1.7e308, 1.7e308], [1.0, 1.0 + 2e-16], [0.0, np.inf, np.nan, 2.0]])
def test_a_histogram_counts_every_finite_value(values):
    assert sum(histogram(np.array(values))["counts"]) == 2


@pytest.mark.parametrize(
    "query",
    [
        "id = 0 or",
        "and id = 0",
        "(id = 0",
        "id = 0)",
        "0 < id < 2",
        "id => 1",
        "id = 1,2",
        "task = 'reach",
        "goal > 1",
        "(" * 999,
    ],
)
def test_a_filter_that_cannot_be_read_says_so(catalog, query):
    with pytest.raises((rs.ArgumentError, rs.UnknownColumnError)):
        catalog.page(query, "id", False, 0)


@pytest.mark.parametrize("query", ["id is 1", "id = 0 xor id = 1", "won", "id < 3 - 1", "task = Pick up"])
def test_a_filter_that_may_be_misread_gives_no_episode(catalog, query):
    page = catalog.page(query, "id", False, 0)
    assert page["doubts"] and not page["ids"]
    with pytest.raises(rs.ArgumentError, match="was searched for"):
        catalog.page(f"not ({query})", "id", False, 0)
    assert not catalog.page("id < 3 pick or 'won'", "id", False, 0)["doubts"]


def test_comparisons_agree_with_the_numbers_in_the_table(tmp_path):
    rewards = [
        np.full(3, 0.7, np.float32),
        np.full(21, 0.1, np.float32),
        [2.1],
        [2.09996],
        [1.7e9 + 0.25],
        [1.7e9],
        [999999.7],
    ]
    catalog = surveyed(write_store(tmp_path / "s", [{"reward": np.array(reward, np.float64)} for reward in rewards]))
    shown = [row[2] for row in catalog.page("", "id", False, 0)["rows"]]
    assert shown == ["2.1", "2.1", "2.1", "2.09996", "1700000000.25", "1700000000", "1000000"]
    for text in shown:
        for sign, compare in {">=": np.greater_equal, ">": np.greater, "<": np.less, "=": np.equal}.items():
            expected = np.flatnonzero(compare(np.array(shown, float), float(text))).tolist()
            assert catalog.page(f"return {sign} {text}", "id", False, 0)["ids"] == expected
