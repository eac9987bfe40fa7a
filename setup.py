"""Lists the packages. Discovery alone cannot install `migrations/` as `registry.migrations`."""

from setuptools import find_packages, setup

setup(
    packages=[
        "registry.cli.starter",  # the files that `sealbook new` copies, which Sealbook never imports
        *find_packages(include=["sealbook*", "registry*", "runners*", "analyses*"]),
        *(f"registry.{name}" for name in find_packages(include=["migrations*"])),
    ]
)
