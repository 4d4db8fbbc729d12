import numpy as np
from handler import PORT, WORKERS, Handler
from pytriton.model_config import ModelConfig, Tensor
from pytriton.triton import Triton, TritonConfig

handler = Handler()


def detect(requests):
    return [{"json": np.array([handler(request["image"][0])], object)} for request in requests]


if __name__ == "__main__":
    config = TritonConfig(
        http_address="127.0.0.1", http_port=PORT, allow_grpc=False, allow_metrics=False
    )
    with Triton(config=config) as triton:
        triton.bind(
            "detect",
            [detect] * WORKERS,
            inputs=[Tensor(name="image", dtype=bytes, shape=(1,))],
            outputs=[Tensor(name="json", dtype=bytes, shape=(1,))],
            config=ModelConfig(batching=False),
        )
        triton.accept_connections()
