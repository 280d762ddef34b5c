"""What to serve from each window. Each kind of field is a module: its options, and the Reader that it binds."""

from rolloutstore.sampling.fields.augment import Augment
from rolloutstore.sampling.fields.field import Field, Latent
from rolloutstore.sampling.fields.goal import Goal
from rolloutstore.sampling.fields.transitions import Next, NStep

__all__ = ["Augment", "Field", "Goal", "Latent", "NStep", "Next"]
