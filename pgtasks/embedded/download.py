"""A script that installs a conda-forge package: download.py SPEC PREFIX."""

import asyncio
import sys
from pathlib import Path

from rattler import VirtualPackage, install, solve


async def download_package(spec: str, prefix: Path) -> None:
    """Install the package that matches `spec`, with its dependencies, into `prefix`."""
    packages = await solve(["conda-forge"], [spec], virtual_packages=VirtualPackage.detect())
    await install(packages, prefix, show_progress=False)


if __name__ == "__main__":
    try:
        asyncio.run(download_package(sys.argv[1], Path(sys.argv[2])))
    except Exception as error:
        sys.exit(str(error))
