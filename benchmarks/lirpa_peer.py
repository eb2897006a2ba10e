"""auto_LiRPA on a dense ReLU network. It needs PyTorch 1.12, so `certify_peer` runs this in another environment."""

import json
import sys
import time

import numpy as np
import torch
from auto_LiRPA import BoundedModule, BoundedTensor, PerturbationLpNorm


def main(path: str) -> None:
    stored = {name: torch.tensor(array) for name, array in np.load(path).items()}
    x, y, low, high = (stored.pop(name) for name in ("x", "y", "low", "high"))
    weights, layers = list(stored.values()), []
    for kernel, bias in zip(weights[::2], weights[1::2], strict=True):
        layers += [torch.nn.Linear(*kernel.shape), torch.nn.ReLU()]
        layers[-2].load_state_dict({"weight": kernel.T, "bias": bias})
    classes, seconds = torch.eye(len(weights[-1])), []
    margins = torch.stack([(classes[label] - classes)[classes[label] == 0] for label in y])

    def proved(rows: torch.Tensor, method: str) -> torch.Tensor:
        options = {"sparse_features_alpha": False, "sparse_spec_alpha": False}  # which fail on batches in 0.3
        model = BoundedModule(torch.nn.Sequential(*layers[:-1]), x[:1], bound_opts=options)
        box, start = BoundedTensor(x[rows], PerturbationLpNorm(x_L=low[rows], x_U=high[rows])), time.process_time()
        least = model.compute_bounds(x=(box,), C=margins[rows], method=method, bound_upper=False)[0]
        seconds.append(time.process_time() - start)
        return (least > 0).all(dim=1)

    # As in kerascov, the dearer method gets only what the cheaper one leaves.
    left, found = torch.arange(len(y)), {}
    for method in ("CROWN", "CROWN-Optimized"):
        with torch.set_grad_enabled(method != "CROWN"):
            left = left[~torch.cat([proved(rows, method) for rows in left.split(25)])]
        found[method] = len(y) - len(left), sum(seconds)
    print(json.dumps(found))


if __name__ == "__main__":
    main(sys.argv[1])
