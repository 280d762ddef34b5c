"""CSV and JSON logs as people and spreadsheets save them."""

import json

import numpy as np
import pandas as pd
import pytest
from conversion.sources import assert_holds, convert, refusal

TRUTH = {"action": np.array([1, 0, 2]), "reward": np.array([0, -0.5, 1250.25]), "done": np.array([0, 0, 1], bool)}
PLAIN = "action,reward,done\n1,0,False\n0,-0.5,False\n2,1250.25,True\n"
LINES = (
    '{"action": 1, "reward": 0, "done": false}\n'
    '{"action": 0, "reward": -0.5, "done": false}\n'
    '{"done": true, "action": 2, "reward": 1250.25}\n'
)
SPELLINGS = {
    "plain.csv": PLAIN,
    "windows.csv": "\ufeff" + PLAIN.replace("\n", "\r\n"),
    "unicode.tsv": PLAIN.replace(",", "\t").encode("utf-16"),
    "german.csv": PLAIN.replace(",", ";").replace(".", ",").replace("1250", "1.250").replace("False", "FALSCH"),
    "hint.csv": "sep=|\n" + PLAIN.replace(",", "|"),
    "titled.csv": "Run 3,,\n,,\n" + PLAIN.replace("\n2", "\n\n,,\n2") + "\n\n",
    "spaced.csv": PLAIN.replace(",", " , ").replace("action", "Action"),
    "quoted.csv": '"action","reward","done",\n"1","0","FALSE",\n"0","\u22120.5","FALSE",\n"2","1,250.25","TRUE",',
    "commented.csv": "# seed 3\n# " + PLAIN.replace("\n0", "\n# paused\n0"),
    "appended.csv": PLAIN.replace("\n2", "\naction,reward,done\n2"),
    "units.csv": PLAIN.replace("\n", "\n-,(points),\n", 1),
    "quoted.jsonl": LINES.replace("-0.5", '"-0.5"').replace("false", '"False"').replace("true", '"True"'),
    "lines.jsonl": LINES,
    "lines.json": "\ufeff" + LINES.replace("\n", "\r\n\r\n"),
    "array.json": "[" + LINES.replace("\n", ", // a step\n") + "]",
    "wrapped.json": '{"env": "x", "steps": [' + LINES.strip().replace("\n", ",") + "]}",
    "pandas.json": json.dumps({name: dict(enumerate(rows.tolist())) for name, rows in TRUTH.items()}),
    "columns.json": '{"action": [1, 0, 2], "reward": [0, -0.5, 1250.25], "done": [false, false, true]}',
}


def write(path, text):
    path.write_bytes(text if isinstance(text, bytes) else text.encode())
    return path


@pytest.mark.parametrize("name", SPELLINGS)
def test_every_spelling_gives_the_same_episode(src, name):
    assert_holds(convert(write(src / name, SPELLINGS[name])), [TRUTH])


def test_vectors_text_and_gaps(src):
    text = 'obs,say,reward\n"[1, 2.5]",café,\n[3.  4.],"a, b",2\n'
    truth = {"obs": np.array([[1, 2.5], [3, 4]]), "say": np.array(["café", "a, b"], object)}
    assert_holds(convert(write(src / "a.csv", text.encode("cp1252"))), [truth | {"reward": np.array([np.nan, 2])}])


def test_a_table_without_a_header_keeps_its_first_row(src):
    store = convert(write(src / "a.csv", "left,0.5\nright,1\n"))
    assert_holds(store, [{"column_0": np.array(["left", "right"], object), "column_1": np.array([0.5, 1])}])


@pytest.mark.parametrize(
    ("name", "text", "words"),
    [
        ("a.csv", PLAIN + "1,0.", ["line 5", "cut off"]),
        ("a.csv", PLAIN + "1,0,5,True\n", ["line 5", "4 cells"]),
        ("a.csv", PLAIN + "Gesamt,1249.75,\n", ["line 5", "'Gesamt'", "no step"]),
        ("a.csv", 'action,reward\n1,"1,250"\n2,3\n', ["'1,250'", "For 1250", "For 1.25"]),
        ("a.csv", "action,reward\n", ["no rows"]),
        ("a.csv", "reward,reward\n1,2\n", ["twice"]),
        ("a.jsonl", LINES[:-9], ["line 3", "cut off"]),
        ("a.jsonl", '{"r": 1, "x": {"r": "r:}"}}\n{"r": 1, "x": {"r": ""}, r: 3}', ["line 2", "'r' twice"]),
        ("a.csv", "episode,reward\na,1\n,2\nb,3\n,4\n", ["'episode' is missing in row 1"]),
        ("a.json", "[]", ["empty"]),
    ],
)
def test_bad_logs_name_the_line(src, name, text, words):
    refusal(write(src / name, text), name, *words)


def test_a_row_of_totals_is_no_step(src):
    (src / "log.csv").write_text("episode,action,reward\n0,1,0.5\n0,0,1\n1,1,2\n,,\nTotal,2,3.5\nMean:,,1.17\n")
    store = convert(src)
    assert [episode["reward"][:].tolist() for episode in store] == [[0.5, 1], [2]]
    (src / "log.csv").write_text("how,action,reward\nmin,1,0.5\nmax,0,1\n")
    assert convert(src)[0]["how"][:].tolist() == ["min", "max"]


@pytest.mark.parametrize("word", ["none", "NA", "null", "-"])
def test_a_word_for_nothing_is_text_unless_it_stands_among_numbers(src, word):
    truth = {"action": np.array([word] * 2, object), "reward": np.array([np.nan, 0.5])}
    assert_holds(convert(write(src / "a.csv", f"obs,action,reward\n1,{word},{word}\n2,{word},0.5\n")), [truth])
    lines = write(src / "a.jsonl", 2 * (json.dumps({"obs": 1, "action": word}) + "\n"))
    assert_holds(convert(lines), [{"action": truth["action"]}])


@pytest.mark.parametrize("cell", ["(0.5)", "0.5-"])
def test_negative_numbers_as_accountants_write_them(src, cell):
    store = convert(write(src / "a.csv", f"action,reward\n1,{cell}\n2,1.5\n"))
    assert store[0]["reward"][:].tolist() == [-0.5, 1.5]


def test_words_for_a_missing_number_in_json_lines(src):
    lines = '{"action": 1, "speed": 0.5}\n{"action": 2, "speed": "n/a"}\n{"action": 3, "speed": "1.5"}\n'
    np.testing.assert_array_equal(convert(write(src / "a.jsonl", lines))[0]["speed"][:], [0.5, np.nan, 1.5])


@pytest.mark.parametrize("delimiter", [",", "\t"])
def test_a_step_whose_floats_are_all_missing_is_never_dropped(src, delimiter):
    x = np.array([np.nan, 1, 2.5, np.nan, np.nan, -4, 5])
    pd.DataFrame({"x": x, "y": x}).to_csv(src / "pose.csv", sep=delimiter, index=False)
    assert "line 2 has only empty cells" in refusal(src)
    pd.DataFrame({"x": x}).to_csv(src / "pose.csv", sep=delimiter, index=False)
    assert_holds(convert(src), [{"x": x}])


def test_an_empty_row_between_timed_rows_is_no_step(src):
    write(src / "pose.csv", "clock,x\n0.5,1.5\n1.5,0.5\n,\n2.5,4.5\n")
    assert convert(src)[0]["x"][:].tolist() == [1.5, 0.5, 4.5]


def test_a_row_of_words_that_begins_like_a_comment_is_a_step(src):
    write(src / "a.csv", "view,action\n.#.,up\n# a remark\n#..,left\n..#,up\n")
    assert convert(src)[0]["view"][:].tolist() == [".#.", "#..", "..#"]
