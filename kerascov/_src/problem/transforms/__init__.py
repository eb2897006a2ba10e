"""Changes to batches of images, shaped (n, height, width, channels) and from 0 to 1, in `keras.ops`. Internal.

Each image has its own parameters, so one compiled step can mix kinds and severities.
"""
