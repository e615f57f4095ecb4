"""Studies: tables whose rows are configs, each trained over seeds."""

SIZES = ("mini", "full")
