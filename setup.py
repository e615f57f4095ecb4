"""Joins the two project folders into one distribution. The metadata is in pyproject.toml."""

from setuptools import find_packages, setup

ROOTS = {"gnas": "projects/GNAS", "recipnorm": "projects/RecipNorm"}

setup(
    packages=[package for root in ROOTS.values() for package in find_packages(root)],
    package_dir={name: f"{root}/{name}" for name, root in ROOTS.items()},
    package_data={
        "gnas": ["configs/*.yaml", "report/templates/*", "study/packaged/*.yaml", "py.typed"],
        "recipnorm": ["*/templates/*", "py.typed"],
    },
)
