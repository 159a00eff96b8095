"""Copies the kernels that the eval suites name into the wheel. pyproject.toml has the rest."""

import shutil
from pathlib import Path

from setuptools import setup
from setuptools.command.build_py import build_py

FOLDERS = ("examples", "tests/kernels")  # MANIFEST.in names them too


class WithKernels(build_py):
    def run(self) -> None:
        super().run()
        if self.editable_mode:  # then they are read from the checkout
            return
        copy = Path(self.build_lib, "max_evol", "evals", "kernels")
        shutil.rmtree(copy, ignore_errors=True)
        for folder in FOLDERS:
            shutil.copytree(folder, copy / folder, ignore=shutil.ignore_patterns("__pycache__"))


setup(cmdclass={"build_py": WithKernels})
