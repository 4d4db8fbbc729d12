"""Count the objects in many images with asyncio: python examples/count_async.py images/*.jpg"""

import asyncio
import os
import sys
from collections import Counter

from peakbox import AsyncClient, PeakboxError


async def count_labels(paths: list[str]) -> Counter[str]:
    counts: Counter[str] = Counter()
    async with AsyncClient(os.environ.get("PEAKBOX_URL", "http://127.0.0.1:8000")) as client:
        async for result in client.detect_many(paths):
            if isinstance(result, PeakboxError):
                print(result, file=sys.stderr)
            else:
                counts.update(detection.label for detection in result.detections)
    return counts


for label, total in asyncio.run(count_labels(sys.argv[1:])).most_common():
    print(total, label)
