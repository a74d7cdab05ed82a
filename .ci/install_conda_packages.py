"""Installs programs from conda-forge into a folder: `install_conda_packages.py PREFIX PACKAGE...`.

Debian 12 has no MongoDB, Kubernetes API server or conda client. py-rattler, the conda project's own library,
comes from PyPI.
"""

import asyncio
import sys

from rattler import VirtualPackage, install, solve


async def create_environment(prefix: str, packages: list[str]) -> None:
    # Virtual packages describe this machine, such as its version of glibc.
    records = await solve(["conda-forge"], packages, virtual_packages=VirtualPackage.detect())
    await install(records, prefix, show_progress=False)
    print("Installed", *sorted(f"{record.name.normalized}-{record.version}" for record in records))


if __name__ == "__main__":
    asyncio.run(create_environment(prefix=sys.argv[1], packages=sys.argv[2:]))
