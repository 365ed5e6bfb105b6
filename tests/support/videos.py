"""Reads a video back."""

from pathlib import Path

import imageio_ffmpeg
import numpy as np


def read_mp4(path):
    reader = imageio_ffmpeg.read_frames(str(Path(path).absolute()))
    header = next(reader)
    frames = [np.frombuffer(frame, np.uint8).reshape(*header["size"][::-1], 3) for frame in reader]
    return np.array(frames), header["fps"]
