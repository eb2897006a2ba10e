"""The library's messages name Python's arguments. On the command line they name the flags."""

import re

_FLAGS = {
    r" ?kc\.Task\(model, loss=\.\.\., failure=\.\.\.\) takes any other\.": "",
    r" A Task works with kc\.evaluate.*?most fuzzers\.": " Choose another --method.",
    r"what needs forward passes alone: kc\.evaluate.*?RandomNoise": (
        "what needs forward passes alone: kerascov audit, sweep, or fuzz --method noise"
    ),
    r"needs classes, but kc\.evaluate does not": "needs classes",
    r"pass (it|such a classifier|the model) without kc\.tasks\.\w+": "leave out --task",
    r"Pass such a classifier without kc\.tasks\.\w+": "Leave out --task",
    r"Pass a classifier as it is, or see kc\.tasks\.MultiLabel and Regression": (
        "Leave out --task for a classifier, or give --task multi-label or --task regression"
    ),
    r"kc\.tasks\.Regression(\(.*?\))?": "--task regression with a --tolerance",
    r"kc\.tasks\.MultiLabel(\(model\))?": "--task multi-label",
    r"kc\.tasks\.Segmentation(\(model\))?": "--task segmentation",
    r"kc\.Classifier\(model, from_logits=True\)": "--from-logits",
    r"attack it with kc\.evaluate": "attack it with kerascov audit",
    r"train with kc\.AdversarialTraining\(model, threat, method='certified'\)": "run kerascov harden --certified",
    r"raise max_(clean|class)_drop": r"raise --max-\1-drop",
    r"a larger class_weight for it": "--balanced",
    r"Pass by='(\w+)'": r"Pass --by \1",
    r"from_logits=False": "--no-from-logits",
    r"kc\.Classifier\(model, output=(.*?)\)": r"--output \1",
    r"kc\.threats\.Text\b": "--threat text",
    r"kc\.threats\.Table\b": "--threat table",
    r"needs a ContinuousThreat, which (.*) is not\. kc\.evaluate.*": r"cannot work under \1. Use --method noise.",
    r"give it as ignore_class=": "give it as --ignore-class",
    r"kc\.Threat, Occlusion, or Corruptions with names= that leaves out": (
        "--threat linf, l2 or occlusion, or --corruptions without"
    ),
    r"the Table's reference does not have": "the --reference data does not have",
    r"give the Table a reference with": "give a --reference with",
    r"no budget in eps\. Name it in categories= alone, or its group if it is one-hot": (
        "no budget in --eps. Name it in --categories alone"
    ),
}


def in_flags(message: object) -> str:
    text = str(message)
    for pattern, flag in _FLAGS.items():
        text = re.sub(pattern, flag, text)
    return text
