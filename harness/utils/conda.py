"""Download of a single conda-forge package, without conda."""

import asyncio
from pathlib import Path
from typing import Any


def fetch_package(spec: str, platform: Any, directory: Path) -> None:
    """Unpack the newest match of `spec` into `directory`, verifying the channel's checksum."""
    from rattler import Client, Gateway, package_streaming

    async def fetch() -> None:
        results = await Gateway().query(["conda-forge"], [platform], [spec], recursive=False)
        record = max(
            (record for records in results for record in records), key=lambda match: match.version
        )
        await package_streaming.download_and_extract(Client(), record.url, directory, record.sha256)

    asyncio.run(fetch())
