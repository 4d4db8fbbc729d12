"""A job for a Ray cluster: python examples/ray_job.py model.onnx images/ results/

Every node needs Peakbox, and the same three paths.
"""

import sys
from pathlib import Path

import ray

from peakbox import Detector

model, images, results = (str(Path(path).resolve()) for path in sys.argv[1:])

ray.data.read_binary_files(images, include_paths=True).map_batches(
    Detector,
    fn_constructor_kwargs={"model": model, "threads": 1},
    fn_kwargs={"min_score": 0.5},
    compute=ray.data.ActorPoolStrategy(),  # autoscales with the work and the resources
    num_cpus=1,
    batch_size=32,
).write_parquet(results)
