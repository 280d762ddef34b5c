"""Named formats: libraries' ways to save episodes, a module for each. They are asked in this order."""

from . import (
    calvin,
    donkeycar,
    dopamine,
    dreamer,
    exported,
    labs,
    lerobot,
    minari,
    rlds,
    rllib,
    robomimic,
    sb3,
    tianshou,
    torchrl,
)

FORMATS = (
    exported.FORMAT,
    sb3.FORMAT,
    tianshou.FORMAT,
    torchrl.BUFFER,
    torchrl.FORMAT,
    rllib.FORMAT,
    robomimic.FORMAT,
    *labs.FORMATS,
    dreamer.EPISODES,
    torchrl.SAVED,
    lerobot.FORMAT,
    rlds.FORMAT,
    minari.FORMAT,
    dreamer.CHUNKS,
    dopamine.FORMAT,
    calvin.FORMAT,
    donkeycar.FORMAT,
)
