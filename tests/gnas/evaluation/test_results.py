import json
import math

from gnas.evaluation.results import domain_result, format_table, summarize


def result(ap, buses=0):
    """A domain with cars, and perhaps buses, that all score `ap`. NaN: it has no box."""
    counts = {"boxes-bus": buses, "boxes-car": 0 if math.isnan(ap) else 5}
    suffixes = ["", *(key.removeprefix("boxes") for key, boxes in counts.items() if boxes)]
    bbox = {"AP75": ap / 2}
    for suffix in suffixes:
        bbox |= {f"AP50{suffix}": ap, f"AP50_area{suffix}": ap + 1}
    return domain_result("list", {"bbox": bbox, "counts": {"images": 1200, **counts}})


def rows(table):
    lines = [line.strip("|").split("|") for line in table.splitlines() if line.startswith("| ")]
    return {cells[0].strip(): [cell.strip() for cell in cells[1:]] for cells in lines}


def test_a_domains_entry():
    assert result(20.0) == {
        "dataset": "list",
        "images": 1200,
        "AP50": 20,
        "AP50_area": 21,
        "AP75": 10,
        "classes": {
            "bus": {"boxes": 0, "AP50": None, "AP50_area": None},
            "car": {"boxes": 5, "AP50": 20, "AP50_area": 21},
        },
    }


def test_the_target_mean_leaves_out_sources_and_empty_domains_and_the_table_says_so():
    domains = {
        "day": result(90, 1),
        "fog": result(30),
        "rain": result(10, 1),
        "void": result(math.nan),
    }
    results = summarize(domains, {"day"}, ["night"], "adaptation")
    results = json.loads(json.dumps(results, allow_nan=False))
    assert results["target_mean"] == {"AP50": 20, "AP50_area": 21}

    table = format_table({**results, "notes": ["The scenes are synthetic."]})
    assert rows(table) == {
        "domain": ["images", "bus", "car", "mAP", "area mAP"],
        "day (source)": ["1,200", "90.0", "90.0", "90.0", "91.0"],
        "fog": ["1,200", "-", "30.0", "30.0", "31.0"],
        "rain": ["1,200", "10.0", "10.0", "10.0", "11.0"],
        "void": ["1,200", "-", "-", "-", "-"],
        "target mean": ["", "", "", "20.0", "21.0"],
    }
    for text in (
        "adaptation",
        "fog's mean, having no boxes: bus",
        "void has no",
        ": night.",
        "synth",
    ):
        assert text in table


def test_without_targets_there_is_no_target_mean():
    for domains in ({"day": result(90)}, {}):
        results = summarize(domains, {"day"}, [], "source-only")
        assert results["target_mean"] == {"AP50": None, "AP50_area": None}
        assert "target mean" not in rows(format_table(results))
        assert "No target domain" in format_table(results)
