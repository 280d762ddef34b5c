import numpy as np
import pytest

import rolloutstore as rs


def test_dtypes_rounds_python_floats_in_every_episode(tmp_path):
    with rs.Writer(tmp_path / "s", dtypes={"reward": "float32"}) as writer:
        for _ in range(2):
            writer.add({"reward": [0.1, 0.2]})
    assert [episode["reward"][:].tolist() for episode in rs.open(tmp_path / "s")] == [
        np.float32([0.1, 0.2]).tolist()
    ] * 2


def test_dtypes_for_a_per_episode_value_is_not_ignored(tmp_path):
    with rs.Writer(tmp_path / "s", dtypes={"seed": "uint8"}) as writer, pytest.raises(rs.ArgumentError, match="dtypes"):
        writer.add({"reward": [0.5]}, meta={"seed": 3})
