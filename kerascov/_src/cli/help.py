"""`--help`, which fits a screen, and `--help-all`."""

from typing import Annotated, Any

import typer
from typer.core import TyperCommand

#: For each command, the arguments of an example, and the options that most users need.
USUAL = {
    "audit": (
        "model.keras test.npz --out report.html --out audit.json",
        "--threat --eps --out --require --time-limit --scale --label-column",
    ),
    "compare": (
        "model.keras hardened.keras test.npz --eps 8/255 --fail-if-worse",
        "--threat --eps --fail-if-worse --least-loss --out",
    ),
    "certify": ("model.keras test.npz --eps 2/255", "--eps --method --inputs --out --time-limit"),
    "sweep": (
        "model.keras test.npz --corruptions gaussian_blur,darkness --out heat_map.png",
        "--threat --inputs --out --corruptions --severities --faults",
    ),
    "fuzz": ("model.keras test.npz --budget 2000 --out findings.npz", "--method --eps --budget --out --time-limit"),
    "select": ("model.keras pool.npz -n 100 --strategy diverse", "--count --by --strategy --out"),
    "harden": (
        "model.keras train.npz --from audit.json",
        "--from --out --validation --test --rounds --max-clean-drop --time-limit",
    ),
    "train-aeg": ("train.npz --epochs 6 --out aeg.keras", "--out --epochs --size --shape --grids --scale"),
    "export": ("model.keras models/digits --guard validation.npz", "--guard --false-alarm-rate --batching"),
    "check-serving": (
        "model.keras test.npz http://localhost:8501/v1/models/digits",
        "--inputs --signature --tolerance",
    ),
    "monitor": (
        "model.keras validation.npz requests.npy --fail-if-worse",
        "--every --to-label --labelled --require --fail-if-worse --out",
    ),
    "study": ("robot --size smoke", "--size --out --dataset --data --model --set"),
    "demo": ("--quick", "--out --quick --seed"),
}


def _show_all(context: typer.Context, asked: bool) -> None:
    if asked:
        context.meta["help_all"] = True
        typer.echo(context.get_help())
        raise typer.Exit


HelpAll = Annotated[bool, typer.Option("--help-all", callback=_show_all, is_eager=True, help="List every option.")]


class Command(TyperCommand):
    def format_help(self, ctx: Any, formatter: Any) -> None:
        (example, usual), everything = USUAL[str(self.name)], ctx.meta.get("help_all")
        groups: dict[str, list[Any]] = {"Arguments": [], "Usual options": []}
        for parameter in self.get_params(ctx):
            if parameter.param_type_name == "argument":
                group = "Arguments"
            elif set(parameter.opts) & set(usual.split()):
                group = "Usual options"
            elif everything:
                group = getattr(parameter, "rich_help_panel", None) or "Further options"
            else:
                continue
            groups.setdefault(group, []).append(parameter.get_help_record(ctx))
        self.format_usage(ctx, formatter)
        self.format_help_text(ctx, formatter)
        formatter.write(f"\nExample:\n  kerascov {self.name} {example}\n")
        for title, records in groups.items():
            if records:
                with formatter.section(title):
                    formatter.write_dl(records, col_max=24)
        if not everything:
            formatter.write(f"\nkerascov {self.name} --help-all lists every option.\n")
