"""Who writes and stores TensorBoard files."""

import enum


class TensorboardMode(enum.Enum):
    """AUTO writes reported scalars to event files, and keeps `get_tensorboard_path()` synced.

    MANUAL writes nothing, and stores only what `upload_tensorboard_files()` selects.
    """

    AUTO = "AUTO"
    MANUAL = "MANUAL"
