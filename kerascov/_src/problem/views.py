"""A model seen through a threat whose values are not the model's own arrays, such as categories or typos."""

import abc
import dataclasses
from dataclasses import dataclass
from typing import Any

from kerascov._src.problem import frames
from kerascov._src.problem.checks import unwrapped
from kerascov._src.problem.inputs import InputLayout, Layout
from kerascov._src.problem.wrappers import Classifier, Wrapper


class Encoding(abc.ABC):
    """How data of some kind becomes values."""

    @abc.abstractmethod
    def layout(self, model: Any, sample: Any, wanted: Any) -> Layout:
        """`wanted` is as `inputs=` of `Classifier`."""

    def arranged(self, model: Any, x: Any) -> Any:
        """The user's data in the form that the model takes."""
        return frames.for_model(model, x)

    def presented(self, model: Any, x: Any, source: Any, rows: Any) -> Any:
        """Inputs that descend from these rows of the user's data `source`, in that data's form."""
        return x


@dataclass(frozen=True, eq=False)
class View:
    """Stands as a wrapper's `inputs`, so that it goes wherever the model does. Without an encoding it admits ids."""

    wanted: Any
    encoding: Encoding | None


def viewed(model: Any, encoding: Encoding | None) -> Wrapper:
    spec: Any = model if isinstance(model, Wrapper) else Classifier(model)
    if isinstance(spec.inputs, View):
        return spec if encoding is None else viewed(without_view(spec), encoding)
    return dataclasses.replace(spec, inputs=View(spec.inputs, encoding))


def without_view(spec: Any) -> Any:
    return dataclasses.replace(spec, inputs=spec.inputs.wanted) if _view_of(spec) else spec


def _view_of(spec: Any) -> View | None:
    return spec.inputs if isinstance(spec, Wrapper) and isinstance(spec.inputs, View) else None


def layout_of(model: Any, sample: Any, inputs: Any, perturbed: bool) -> Layout:
    if not isinstance(inputs, View):
        return InputLayout(model, sample, inputs, perturbed)
    if inputs.encoding is None or not perturbed:
        return InputLayout(model, sample, inputs.wanted, perturbed)
    return inputs.encoding.layout(model, sample, inputs.wanted)


def arranged(spec: Any, x: Any) -> Any:
    view, model = _view_of(spec), unwrapped(spec)
    return view.encoding.arranged(model, x) if view and view.encoding else frames.for_model(model, x)


def presented(spec: Any, x: Any, source: Any, rows: Any) -> Any:
    view = _view_of(spec)
    return view.encoding.presented(unwrapped(spec), x, source, rows) if view and view.encoding and x is not None else x
