"""A script that installs a conda-forge package and what it needs: `fetch.py SPEC PREFIX`."""

import asyncio
import os
import sys
from pathlib import Path

from rattler import Gateway, VirtualPackage, install, solve


async def fetch(spec: str, prefix: Path) -> None:
    downloads = prefix.parent / "downloads"
    gateway = Gateway(cache_dir=downloads / "index")
    records = await solve(["conda-forge"], [spec], gateway=gateway, virtual_packages=VirtualPackage.detect())
    await install(records, prefix, cache_dir=downloads / "packages", show_progress=False)


if __name__ == "__main__":
    os.umask(0o022)  # When root fetches PostgreSQL, the user `nobody` must be able to run it.
    try:
        asyncio.run(fetch(sys.argv[1], Path(sys.argv[2])))
    except Exception as error:  # Rattler's errors share no narrower class.
        sys.exit(str(error))
    os._exit(0)  # Rattler's threads can crash an interpreter that is shutting down.
