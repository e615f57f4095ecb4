"""Scoring a stored model on every domain."""

import json
import time
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from detectron2.config import CfgNode
from detectron2.utils import comm
from torch import nn

from gnas.config import INCIDENTAL, Settings, default_config, flatten
from gnas.data.classes import Labelled
from gnas.data.loader import EvaluationBatches, Record, load
from gnas.engine.data_checks import has_mostly_small_boxes
from gnas.engine.datasets import Datasets
from gnas.engine.feature_cache import use_cache
from gnas.engine.lineage import digest, identify_test_data
from gnas.evaluation.bootstrap import Ranking
from gnas.evaluation.evaluator import VOCEvaluator
from gnas.evaluation.limits import estimate_detection_limit, fit_limits_to_data
from gnas.evaluation.results import domain_result, summarize
from gnas.model_file import ModelFile
from gnas.runtime import autocast
from recipnorm.common.log import clock, logger

SECONDS_BETWEEN_LINES = 30


class Scores(NamedTuple):
    results: dict[str, Any]  # the contents of results.json
    rankings: dict[str, list[Ranking]]  # in the order of its domains and classes


def score(cfg: CfgNode, file: ModelFile, datasets: Datasets) -> Scores | None:
    """Every process takes a share of the images, and the first one gets the scores."""
    scored, limits, model_limit = {}, {}, None
    for name, records in datasets.test.items():
        dataset_cfg = cfg.clone()
        fit_limits_to_data(
            dataset_cfg, max(file.detection_limit, estimate_detection_limit(records))
        )
        limits[name] = dataset_cfg.TEST.DETECTIONS_PER_IMAGE
        if limits[name] != model_limit:
            (model_cfg, model), model_limit = file.build(dataset_cfg), limits[name]
            use_cache(model, model_cfg)
        scored[name] = _run(model_cfg, model, name, Labelled(file.class_names, records))
    if not comm.is_main_process():
        return None

    sources = datasets.find_source_domains(file.trained_on, file.training_images)
    overlaps = datasets.count_matching_images(file.training_images)
    adapted_counts = datasets.count_matching_images(file.unlabelled_images)
    file_digests = set(() if file.unlabelled_images else file.adapted_on)  # all that format 1 has
    domains, rankings, seen, notes = {}, {}, {}, list[str]()
    for name, records in datasets.test.items():
        key = datasets.domains[name]
        figures, rankings[key] = scored[name]
        domains[key] = domain_result(name, figures) | identify_test_data(records)
        domains[key] |= {"training_images": overlaps[name], "max_detections": limits[name]}
        notes += _list_domain_notes(cfg, model_cfg, key, domains[key], records)
        count = adapted_counts[name] or sum(
            digest(r) in file_digests for r in records if file_digests
        )
        if count:
            seen[key] = count
    notes += [
        f"The model adapted on {count:,} of the images that {domain} is scored on, without labels."
        for domain, count in seen.items()
    ]
    if datasets.dropped_counts:
        notes.append(f"Boxes of these classes are left out: {', '.join(datasets.dropped_counts)}.")
    run = {
        "seed": file.config["SEED"],
        "steps": file.config["SOLVER.MAX_ITER"],
        "adapted_on_scored_images": seen,
        "notes": notes,
        "trained_on": file.trained_on,
        "training_fingerprint": file.training_fingerprint,
        "input_hashes": file.input_hashes,
        "training_version": file.training_version,
        "cells": list(file.genotype or ()),
        "settings": recorded_settings(cfg, file),
    }
    return Scores(summarize(domains, sources, datasets.missing, file.protocol) | run, rankings)


def _list_domain_notes(
    cfg: CfgNode, model_cfg: CfgNode, domain: str, result: dict[str, Any], records: list[Record]
) -> Iterator[str]:
    """What a reader must know of a domain's `result`. `model_cfg` has the model's anchors."""
    if count := result["training_images"]:
        yield f"{count:,} of the {len(records):,} images of {domain} are training images."
    if (limit := result["max_detections"]) != cfg.TEST.DETECTIONS_PER_IMAGE:
        yield f"{domain} is evaluated with up to {limit:,} detections per image."
    test_size = cfg.INPUT.MIN_SIZE_TEST, cfg.INPUT.MAX_SIZE_TEST
    if has_mostly_small_boxes(model_cfg, records, test_size):
        yield (
            f"After resizing, most boxes of {domain} are too small to detect: "
            "raise INPUT.MIN_SIZE_TEST and INPUT.MAX_SIZE_TEST."
        )
    if any(record.get("is_model_labelled") for record in records):
        yield f"{domain} is model-labelled, so its AP is agreement with that model."


def recorded_settings(cfg: CfgNode, file: ModelFile) -> Settings:
    """How the model was trained and is scored, apart from its seed.

    Defaults are left out, so that runs still agree after a version has added a key.
    """
    defaults = flatten(default_config())
    scoring = {key: value for key, value in flatten(cfg).items() if "TEST" in key}
    # The fingerprints of the data speak for these.
    lists = "DATASETS.TEST", "DATASETS.SOURCE_TEST", "DATASETS.BOX_CONVENTIONS"
    relevant = defaults.keys() - {*INCIDENTAL, *lists, "SEED"}
    return {
        key: value
        for key, value in sorted((file.config | scoring).items())
        if key in relevant and json.dumps(value) != json.dumps(defaults[key])
    }


@torch.inference_mode()
def _run(cfg: CfgNode, model: nn.Module, name: str, data: Labelled) -> tuple[Any, list[Ranking]]:
    logger.info(f"Scoring {name}: {len(data.records):,} images")
    evaluator = VOCEvaluator(name, data)
    evaluator.reset()
    batches = EvaluationBatches(cfg, data.records)
    start = said = time.perf_counter()
    with autocast(cfg):
        for done, batch in enumerate(load(batches, range(len(batches)), cfg), start=1):
            evaluator.process(batch, model(batch))
            if (now := time.perf_counter()) - said > SECONDS_BETWEEN_LINES:
                said, share = now, done / len(batches)
                logger.info(f"  {share:.0%}, {clock((now - start) * (1 / share - 1))} left")
    return evaluator.evaluate(), evaluator.rankings
