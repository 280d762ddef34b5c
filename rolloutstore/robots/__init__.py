"""A store as LeRobot sees a dataset. The export, the dataset class and the trainer's reader all build on this."""
