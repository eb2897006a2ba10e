"""A problem as files and flags."""

import json

import numpy as np
import pandas as pd
from hypothesis import strategies as st
from PIL import Image

from tests.truth import oracle, samples
from tests.truth.cases import CLASSIFIERS, cases

FILES = {
    "vectors": ["npz", "npy", "csv", "german csv"],
    "images": ["npz", "npy", "folders", "listed"],
    "table": ["csv", "german csv", "utf-16 tsv"],
    "text": ["csv", "german csv", "utf-16 tsv"],
}
CSV = {"csv": {}, "german csv": {"sep": ";", "decimal": ","}, "utf-16 tsv": {"sep": "\t", "encoding": "utf-16"}}
# Functions, classes of one's own, several inputs and masks need Python.
SAYABLE = {
    "threat": ("linf", "l2", "uneven", "darkness", "shift", "occlusion", "whole numbers", "amounts", "typos"),
    "quirk": (None, "two heads", "saturated", "rounding", "litert"),
    "inputs": ("one", "named"),
    "labels": ("numbers",),
    "form": ("plain", "columns reversed"),
}


@st.composite
def saved_cases(draw, **wanted):
    """A case that a command can say, and the kind of file that holds its data."""
    kind = draw(st.sampled_from(wanted.pop("kind", tuple(FILES))))
    pictures = {"threat": ("darkness", "shift", "occlusion")} if kind == "images" else {}
    case = draw(cases(**SAYABLE | pictures | wanted, kind=(kind,)))
    files = FILES[kind] if kind != "images" or case.task in CLASSIFIERS else FILES[kind][:2]
    return case, draw(st.sampled_from(files))


def _numbers(values):
    return ",".join(repr(float(value)) for value in np.ravel(values))


class Saved:
    """Writes a problem into a folder, and runs commands on it."""

    def __init__(self, problem, files, folder, run):
        self.problem, self.case, self.folder, self._run = problem, problem.case, folder, run
        self.model = folder / ("model.tflite" if problem.litert else "model.keras")
        if problem.litert:
            self.model.write_bytes(problem.litert)
        else:
            problem.model.save(self.model)
        self.data, self.flags = self._write(files)
        self.flags += self._task_flags()

    def run(self, command, *arguments, models=1):
        """The figures of a command that ends well."""
        code, out, err = self._run(command, *[self.model] * models, self.data, *arguments, *self.flags, "--json")
        assert not code, err
        return json.loads(out)

    def _write(self, files):
        if files in CSV:
            return self._write_csv(CSV[files])
        if self.case.kind == "images":
            return self._write_images(files)
        return self._write_arrays(files, self.problem.rows), []

    def _write_arrays(self, files, x):
        if files == "npz":
            np.savez(self.folder / "data.npz", x=x, y=self.problem.y)
            return self.folder / "data.npz"
        np.save(self.folder / "x_data.npy", x)
        np.save(self.folder / "y_data.npy", self.problem.y)
        return self.folder / "x_data.npy"

    def _write_csv(self, dialect):
        x, y = self.problem.data
        frame = x if self.case.kind == "table" else pd.DataFrame(x, columns=["text"] if x.ndim == 1 else list("abcd"))
        labels = {f"answer {number}": column for number, column in enumerate(y.reshape(len(y), -1).T)}
        frame.assign(**labels).to_csv(self.folder / "data.csv", index=False, **dialect)
        return self.folder / "data.csv", ["--label-column", ",".join(labels)]

    def _write_images(self, files):
        (white, mean, std), y = samples.pixel_scale(self.case), self.problem.y
        pixels = np.round(255 / white * (self.problem.rows * std + mean)).astype("uint8")
        flags = ["--scale", repr(white / 255), "--mean", _numbers(mean), "--std", _numbers(std)]
        if files in ("npz", "npy"):
            return self._write_arrays(files, pixels), flags
        names = [f"{f'kind {label}/' * (files == 'folders')}{number:03}.png" for number, label in enumerate(y)]
        for name, image in zip(names, pixels, strict=True):
            (self.folder / "images" / name).parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(image.squeeze()).save(self.folder / "images" / name)
        if files == "listed":
            pd.DataFrame({"file": names, "label": y})[::-1].to_csv(self.folder / "images/labels.csv", index=False)
            return self.folder / "images", flags
        classes = [f"kind {label}" for label in range(2 if self.case.task == "binary" else 4)]
        return self.folder / "images", [*flags, "--classes", ",".join(classes)]

    def _task_flags(self):
        case = self.case
        flags = {
            "regression": ["--task", "regression", "--tolerance", oracle.TOLERANCE],
            "segmentation": ["--task", "segmentation", "--min-iou", oracle.MIN_IOU],
            "multi-label": ["--task", "multi-label"],
        }.get(case.task, [])
        flags += ["--threshold", case.threshold] * (case.threshold != 0.5)
        return flags + ["--output", "judged"] * (case.quirk == "two heads")

    @property
    def threat(self):
        problem, case = self.problem, self.case
        if case.kind == "table":
            return ["--eps", f"{problem.moving}={problem.eps!r}", "--categories", "sort"]
        if case.kind == "vectors":
            return ["--norm", "l2" if case.threat == "l2" else "linf", "--eps", _numbers(problem.eps * problem.free)]
        return {
            "typos": ["--edits", 1],
            "darkness": ["--threat", "corruptions", "--corruptions", "darkness", "--severities", "1,5"],
            "shift": ["--threat", "spatial", "--rotation", 0, "--shift", 2],
            "occlusion": ["--threat", "occlusion", "--occlusion", 0.5],
            "all values": ["--eps", f"{round(100 * case.budget)}/255"],
        }[case.threat]
