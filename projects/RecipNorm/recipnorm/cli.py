"""The `recipnorm` command. A subcommand imports what it needs, so that --help answers at once."""

import argparse
from collections.abc import Callable, Sequence
from dataclasses import fields
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

from .adaptation.domains import read_domain
from .adaptation.settings import (
    METHOD_NAMES,
    NORM_NAMES,
    RN_OPTIONS,
    Conduct,
    Recipe,
    default_steps,
    flag,
)
from .adaptation.task import Selection, make_task
from .common.errors import UserError, exit_status
from .common.stopping import stopping_at_once


def main(argv: Sequence[str] | None = None) -> int:
    args = _parser().parse_args(argv)
    return exit_status("recipnorm", stopping_at_once()(lambda: args.run(args)))


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="recipnorm", description="Adapt an image classifier to a domain that has no labels."
    )
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    train = commands.add_parser(
        "train",
        help="train on labelled sources and an unlabelled target",
        epilog="A PATH is a folder of class folders, or a list of 'path label' lines. "
        "The target needs no labels: any that it has are used for scoring only.",
    )
    train.set_defaults(run=_train)
    add: Callable[..., object] = train.add_argument
    add(
        "--source",
        type=Path,
        nargs="+",
        action="extend",
        required=True,
        metavar="PATH",
        help="several are pooled",
    )
    add("--target", type=Path, required=True, metavar="PATH")
    add("--output", type=Path, required=True, metavar="DIR")
    add("--method", type=str.lower, choices=METHOD_NAMES, default=Recipe.method, help=_DEFAULT)
    add("--norm", type=str.lower, choices=NORM_NAMES, default=Recipe.norm, help=_DEFAULT)
    add("--seed", type=_SEED, default=Recipe.seed, metavar="N", help=_DEFAULT)
    add("--resume", action="store_true", help="go on with the run in DIR, if there is one")
    add("--unlabelled", action="store_true", help="ignore the target's labels and folder names")
    _add_shared(train)

    benchmark = commands.add_parser(
        "benchmark",
        help="train every task with every method, norm and seed, and print the table",
        epilog="The same command goes on from wherever it was stopped.",
    )
    benchmark.set_defaults(run=_benchmark)
    add = partial(benchmark.add_argument, nargs="+")
    add("domains", type=Path, metavar="PATH", help="each domain's folder or list")
    add("--method", type=str.lower, choices=METHOD_NAMES, default=[Recipe.method], help=_DEFAULT)
    add("--norm", type=str.lower, choices=NORM_NAMES, default=["bn", "rn"], help=_DEFAULT)
    add("--seed", type=_SEED, default=[0, 1, 2], metavar="N", help=_DEFAULT)
    benchmark.add_argument("--output", type=Path, required=True, metavar="DIR")
    benchmark.add_argument("--resume", action="store_true", help="implied")
    add = benchmark.add_mutually_exclusive_group().add_argument
    add("--tasks", nargs="+", metavar="A[+B]:C", help="sources and a target (default: every pair)")
    add("--multi-source", action="store_true", help="each domain is the target of all the others")
    _add_shared(benchmark)
    return parser


def _between(kind: type, low: float, high: float) -> Callable[[str], Any]:
    def number(text: str) -> Any:
        if not low <= (value := kind(text)) <= high:
            raise argparse.ArgumentTypeError(f"{text} is not between {low:,} and {high:,}")
        return value

    return number


_DEFAULT = "default: %(default)s"
_COUNT, _SEED = _between(int, 1, 9_999_999), _between(int, 0, 2**32 - 1)


def _add_shared(parser: argparse.ArgumentParser) -> None:
    def option(name: str, text: str, **details: Any) -> None:
        default = getattr(Recipe, name, getattr(Conduct, name, None))
        if isinstance(default, bool):
            details["action"] = argparse.BooleanOptionalAction
        text += f" ({_DEFAULT})" * (default is not None)
        group.add_argument(flag(name), default=default, help=text, **details)

    count = {"type": _COUNT, "metavar": "N"}
    group: Any = parser.add_argument_group("partial adaptation").add_mutually_exclusive_group()
    option("target_classes", "keep only these of the target", nargs="+", metavar="NAME")
    option("first_classes", "keep only the target's first N, alphabetically", **count)

    group = parser.add_argument_group("data")
    text = "accept target images that are copies of source images"
    group.add_argument("--allow-duplicates", action="store_true", help=text)
    text = "the values of black and white in images of more than 8 bits"
    group.add_argument(
        "--pixel-range", type=float, nargs=2, default=(), metavar=("LOW", "HIGH"), help=text
    )

    group = parser.add_argument_group("recipe")
    group.add_argument("--steps", help="default: 20,004, or 5,000 for ba3us", **count)
    option("backbone", "a timm name", metavar="NAME")
    option("weights", "the backbone's: pretrained, none or a file", metavar="FILE")
    option("batch_size", "images of each domain", type=_between(int, 2, 4096), metavar="N")
    # Below 32 a strided convolution meets a 1×1 map, where torch's bfloat16 gradient is wrong.
    option("image_size", "the crop's side", type=_between(int, 32, 2048), metavar="N")
    option("lr", "the backbone's rate; new layers get ten times it", type=_between(float, 0, 1e9))
    option("precision", "mixed is 16-bit wherever that is faster", choices=("mixed", "float32"))
    option("complement_weight", "BA3US's beta", type=_between(float, 0, 1000), metavar="B")

    group = parser.add_argument_group("ablations of RN")
    option(
        "fixed_gate", "a constant in place of the gates", type=_between(float, 0, 1), metavar="G"
    )
    option("compensation", "borrow from similar channels, not from the same one")
    option("distance", "between channels", choices=("l2", "l1", "cosine"))
    option("group_size", "channels that share a row of the softmax; 1 is the full C x C", **count)
    option("gate_decay", "weight decay on the gates")

    group = parser.add_argument_group("options that may change on resuming")
    option("device", "cpu, cuda or cuda:N (default: a GPU if there is one)")
    option("checkpoint_period", "steps between two saves", **count)
    option("eval_period", "steps between two scorings (default: a 40th of the run)", **count)
    option("report", "run the paper's analyses, and write report.html")


def _recipes(args: argparse.Namespace, choices: Sequence[tuple[str, str, int]]) -> list[Recipe]:
    """One for each method, norm and seed. An option reaches only those that it applies to."""
    from .common.bit_depth import check_pixel_range

    args.pixel_range = tuple(args.pixel_range)
    check_pixel_range(args.pixel_range, "--pixel-range")
    owners = dict.fromkeys(RN_OPTIONS, "rn") | {"complement_weight": "ba3us"}
    given = {f.name: value for f in fields(Recipe) if (value := getattr(args, f.name)) != f.default}
    for name in given.keys() & owners:
        if not any(owners[name] in choice for choice in choices):
            raise UserError(f"{flag(name)} has no effect without {owners[name]}")
    recipes = []
    for method, norm, seed in choices:
        own: dict[str, Any] = {
            k: v for k, v in given.items() if owners.get(k) in (None, method, norm)
        }
        own |= {"method": method, "norm": norm, "seed": seed}
        own["steps"] = args.steps or default_steps(method)
        recipes.append(Recipe(**own))
    return recipes


def _conduct(args: argparse.Namespace) -> Conduct:
    return Conduct(**{field.name: getattr(args, field.name) for field in fields(Conduct)})


def _train(args: argparse.Namespace) -> None:
    [recipe] = _recipes(args, [(args.method, args.norm, args.seed)])
    selection = Selection(
        args.target_classes, args.first_classes, args.unlabelled, args.allow_duplicates
    )
    task = make_task([*map(read_domain, args.source)], read_domain(args.target), selection)

    from .adaptation.job import run

    run(task, recipe, _conduct(args), args.output, args.resume)


def _benchmark(args: argparse.Namespace) -> None:
    grid = dict.fromkeys(product(args.seed, args.method, args.norm))
    recipes = _recipes(args, [(method, norm, seed) for seed, method, norm in grid])

    from .adaptation.benchmark import choose_routes, name_domains, run_benchmark

    paths = name_domains(args.domains)
    routes = choose_routes(list(paths), args.tasks, args.multi_source)
    selection = Selection(args.target_classes, args.first_classes, False, args.allow_duplicates)
    run_benchmark(paths, routes, recipes, selection, _conduct(args), args.output)
