"""Which folders are installed. All else is in pyproject.toml, which cannot add a folder to those that it finds."""

from setuptools import find_packages, setup

CHECKPOINTS = "refimpl.course.checkpoints"  # the tests' tiny checkpoints, which the lessons run on too

setup(
    packages=[*find_packages(include=["refimpl*", "cuda_kernels*"]), CHECKPOINTS],
    package_dir={CHECKPOINTS: "tests/fixtures/models"},
    package_data={
        "": ["*.txt", "*.html", "py.typed"],
        CHECKPOINTS: ["*/*"],
        "refimpl.course.village": ["*/*.json", "*/*.safetensors"],
    },
    include_package_data=False,
)
