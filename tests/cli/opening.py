"""Opens files as a command does."""

from pathlib import Path

from kerascov._src.cli.inputs import open_inputs
from kerascov._src.cli.options import DataOptions
from kerascov._src.cli.subject import Subject, open_model


def opened(model, data, judging=None, reference=None, **flags):
    reading = DataOptions(**flags)
    subject = open_model(Path(model), reading, judging) if model else Subject(reading)
    return open_inputs(subject, Path(data), reference=reference)
