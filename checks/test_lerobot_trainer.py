"""`lerobot-train` itself, through the reader. Where LeRobot can read the same data, the losses must be its own."""

import numpy as np
import pytest

from lerobot_data import EXPECTED, PLUGIN, losses_in, record, run, train  # isort: skip  it turns lookups off
from robots.robot_data import CAMERA, actions, group, image, images, lerobot, rlds, sequence, tensor

import rolloutstore as rs

EVERYTHING = """--num_workers=2 --dataset.episodes=[3,0,1] --dataset.eval_split=0.3 --eval_steps=2
    --dataset.image_transforms.enable=true --steps=4 --save_freq=2""".split()  # noqa: SIM905


@pytest.fixture(scope="module")
def recorded(tmp_path_factory):
    return record(tmp_path_factory.mktemp("recorded") / "data")


@pytest.fixture(scope="module")
def from_rlds(tmp_path_factory):
    """Its actions are in two parts, and wider than the recorded ones."""
    folder = tmp_path_factory.mktemp("rlds")
    observation = group(image=image("uint8", 64, 64, 3), state=tensor("float32", 2))
    action = group(world_vector=tensor("float32", 2), gripper=tensor("float32", 1))
    step = group(observation=observation, action=action, is_first=tensor("bool"), language_instruction={"text": {}})
    examples = [
        {
            "steps/observation/image": images(own),
            "steps/observation/state": actions(own) / 2,
            "steps/action/world_vector": actions(own),
            "steps/action/gripper": np.array(own, np.float32) % 2,
            "steps/is_first": np.arange(len(own)) == 0,
            "steps/language_instruction": [b"wipe"] * len(own),
        }
        for own in EXPECTED
    ]
    rlds(folder / "toy/1.0.0", group(steps=sequence(step)), {"train": [examples]})
    return rs.convert(folder / "toy", folder / "store", progress=False).set_attrs(fps=30).path


def test_a_converted_folder_gives_the_stock_losses_and_resumes(recorded, tmp_path):
    store = rs.convert(recorded, tmp_path / "store", progress=False)
    stock = train(recorded, tmp_path / "stock", *EVERYTHING)
    assert len(set(stock)) == 6  # four of training, and two of evaluation
    assert train(str(store.path), tmp_path / "ours", *EVERYTHING) == stock

    def resumed(output, *options):
        saved = tmp_path / output / "checkpoints/000002/pretrained_model/train_config.json"
        return losses_in(run("lerobot-train", *options, f"--config_path={saved}", "--resume=true", "--num_workers=0"))

    assert resumed("ours", PLUGIN) == resumed("stock")


def test_a_folder_of_version_2_trains_as_one_of_version_3(tmp_path):
    lerobot(tmp_path / "old", version="v2.1")
    rs.export(rs.convert(tmp_path / "old", tmp_path / "store", progress=False), tmp_path / "new", format="lerobot")
    assert train(str(tmp_path / "old"), tmp_path / "ours") == train(tmp_path / "new", tmp_path / "stock")


def test_rlds_trains_as_its_export_does(from_rlds, tmp_path):
    rs.export(from_rlds, tmp_path / "export", format="lerobot")
    assert train(str(from_rlds), tmp_path / "ours") == train(tmp_path / "export", tmp_path / "stock")


def test_a_mixture_trains(recorded, from_rlds, tmp_path):
    (tmp_path / "mix.toml").write_text(
        f"[[source]]\nroot = '{recorded}'\nweight = 3\n"
        f"[[source]]\nroot = '{from_rlds}'\nweight = 1\nrename = {{ 'obs/image' = '{CAMERA}' }}"
    )
    options = ("--num_workers=1", "--dataset.eval_split=0.25", "--eval_steps=3")
    assert len(set(train(str(tmp_path / "mix.toml"), tmp_path / "run", *options))) == 4
