"""The `gnas` command. Each subcommand imports what it needs, so that --help answers at once."""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

from gnas.report import command as report_command
from gnas.study import command as study_command
from recipnorm.common.errors import UserError, exit_status


def main(argv: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if argv is None else argv)
    args = _parser().parse_args(study_command.delimit(words) if words[:1] == ["study"] else words)
    try:
        return exit_status("gnas", lambda: args.run(args))
    except ModuleNotFoundError as error:
        if error.name != "detectron2":
            raise
        print("gnas: error: install Detectron2 from conda-forge: see the README", file=sys.stderr)
        return 1


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="gnas", description="Train a detector on clear days, and use it in any weather."
    )
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    demo = commands.add_parser("demo", help="run the whole job on drawn scenes, in minutes")
    demo.set_defaults(run=_demo)
    demo.add_argument("--output", type=Path, default=Path("output/demo"), metavar="DIR")
    demo.add_argument("--resume", action="store_true", help="implied: a demo always goes on")
    demo.add_argument("opts", nargs="*", metavar="KEY VALUE", help="config overrides")

    check = commands.add_parser("check", help="list the data under a folder, and every bad file")
    check.set_defaults(run=_check)
    check.add_argument("root", type=Path, metavar="ROOT")
    check.add_argument("--json", action="store_true", help="print the counts as JSON")
    check.add_argument("--decode", action="store_true", help="decode every image too (slower)")
    check.add_argument("--own", action="store_true", help="take no folder for the benchmark's")
    check.add_argument(
        "--box-conventions",
        nargs="+",
        default=[],
        metavar="NAME",
        help="as DATASETS.BOX_CONVENTIONS",
    )
    _add_pixel_range(check)

    train = commands.add_parser(
        "train",
        help="search a head, retrain with it and score every domain",
        epilog="Data is looked for under $DETECTRON2_DATASETS, or else in datasets/.",
    )
    train.set_defaults(run=_train)
    add = train.add_argument
    add("--config-file", metavar="FILE", help="a path, or a packaged name such as gnas_mini.yaml")
    add("--resume", action="store_true", help="go on with the run in OUTPUT_DIR, if there is one")
    add("--eval-only", action="store_true", help="score MODEL.WEIGHTS without training")
    add("--overwrite", action="store_true", help="with --eval-only, replace earlier results")
    add("--num-gpus", type=int, default=1, metavar="N", help="processes on each machine")
    add("--num-machines", type=int, default=1, metavar="N")
    add("--machine-rank", type=int, default=0, metavar="N")
    add("--dist-url", default="auto", metavar="URL", help="tcp://HOST:PORT of the first machine")
    add("opts", nargs=argparse.REMAINDER, metavar="KEY VALUE", help="config overrides")

    predict = commands.add_parser("predict", help="draw and list what a model finds in your files")
    predict.set_defaults(run=_predict)
    _add_model(predict)
    add = predict.add_argument
    add(
        "inputs",
        type=Path,
        nargs="+",
        metavar="INPUT",
        help="images, videos, directories or a COCO JSON",
    )
    add("--output", type=Path, required=True, metavar="DIR")
    add("--batch-size", type=int, default=4, metavar="N", help="default: %(default)s")
    add("--device", help="cpu, cuda or cuda:N (default: a GPU if there is one)")
    add("--overwrite", action="store_true", help="replace an earlier prediction's files in DIR")
    _add_pixel_range(predict)

    export = commands.add_parser("export", help="write a model as ONNX, and check it")
    export.set_defaults(run=_export)
    _add_model(export)
    export.add_argument("--output", type=Path, required=True, metavar="FILE.onnx")
    export.add_argument("--overwrite", action="store_true", help="replace an earlier export")

    report = commands.add_parser("report", help="compare runs, as Markdown, CSV or LaTeX tables")
    report.set_defaults(run=report_command.run)
    report_command.add_arguments(report)

    study = commands.add_parser("study", help="train a table's rows over seeds, and write it")
    study.set_defaults(run=study_command.run)
    study_command.add_arguments(study)
    return parser


def _add_model(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", type=Path, metavar="MODEL", help="a run's model_final.pth")
    parser.add_argument(
        "--threshold",
        type=float,
        default=0.5,
        metavar="SCORE",
        help="keep the detections that score above this (default: %(default)s)",
    )
    parser.add_argument(
        "--max-detections", type=int, metavar="N", help="per image (default: the model's limit)"
    )


def _add_pixel_range(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--pixel-range",
        type=float,
        nargs=2,
        default=(),
        metavar=("LOW", "HIGH"),
        help="the values of black and white in images of more than 8 bits",
    )


def _train(args: argparse.Namespace) -> None:
    from gnas.engine import job

    if args.overwrite and not args.eval_only:
        raise UserError("--overwrite needs --eval-only: a training run is never replaced")
    cluster = job.Cluster(args.num_gpus, args.num_machines, args.machine_rank, args.dist_url)
    cluster = cluster.apply_torchrun_environment()
    cfg = job.configure(args.config_file, args.opts, args.num_gpus, args.eval_only)
    if args.eval_only:
        job.evaluate(cfg, cluster, args.overwrite)
    else:
        job.train(cfg, args.resume, cluster)


def _check(args: argparse.Namespace) -> int:
    from gnas.data.box_conventions import parse_box_conventions
    from gnas.data.check import check

    conventions = parse_box_conventions(args.box_conventions)
    return check(args.root, args.json, args.decode, args.own, conventions, args.pixel_range)


def _predict(args: argparse.Namespace) -> int:
    from gnas.deploy.detector import Detector
    from gnas.deploy.predict import predict

    names = "threshold", "batch_size", "device", "max_detections", "pixel_range"
    options = {name: getattr(args, name) for name in names}
    return predict(Detector.load(args.model, **options), args.inputs, args.output, args.overwrite)


def _export(args: argparse.Namespace) -> None:
    from gnas.deploy.export import export

    summary = export(args.model, args.output, args.threshold, args.max_detections, args.overwrite)
    print(f"{summary}.\nSaved as {args.output}")


def _demo(args: argparse.Namespace) -> None:
    from gnas.engine.demo import run_demo

    run_demo(args.output, args.opts)
