"""Drop-in replacements for other projects' torch datasets."""

from rolloutstore.compat.lerobot import LeRobotDataset, LeRobotDatasetMetadata
from rolloutstore.compat.world_models import RolloutObservationDataset, RolloutSequenceDataset

__all__ = ["LeRobotDataset", "LeRobotDatasetMetadata", "RolloutObservationDataset", "RolloutSequenceDataset"]
