"""One stage for a CPU. With the `batch_sizes` setting, three stages with dynamic batching."""

import sys

import numpy as np
from handler import PORT, SETTINGS, WORKERS, Codec, Handler, report_ready
from mosec import Server, Worker
from runtimes import load_onnxruntime


class BytesWorker(Worker):
    def deserialize(self, data):
        return data

    def serialize(self, data):
        return data


class Detect(BytesWorker):
    def __init__(self):
        super().__init__()
        self.handler = Handler()

    def forward(self, data):
        return self.handler(data)


class CodecWorker(BytesWorker):
    def __init__(self):
        super().__init__()
        self.codec = Codec()


class Preprocess(CodecWorker):
    def forward(self, data):
        return self.codec.decode_request(data)


class Infer(Worker):
    """One session for each padded batch size, because cuDNN plans again when a shape changes."""

    def __init__(self):
        super().__init__()
        self.sessions = {size: load_onnxruntime(SETTINGS, size) for size in SETTINGS["batch_sizes"]}
        codec = Codec()
        inputs, _ = codec.preprocess(np.zeros((*codec.size[::-1], 3), np.uint8))
        for size in self.sessions:
            self.run_batch([inputs] * size)
        report_ready()

    def run_batch(self, batch):
        size = min(size for size in self.sessions if size >= len(batch))
        padded = batch + batch[-1:] * (size - len(batch))
        inputs = {name: np.concatenate([item[name] for item in padded]) for name in batch[0]}
        return self.sessions[size](inputs)

    def forward(self, data):
        outputs = self.run_batch([inputs for inputs, _, _ in data])
        return [
            ([output[index] for output in outputs], region, size)
            for index, (_, region, size) in enumerate(data)
        ]


class Postprocess(CodecWorker):
    def forward(self, data):
        return self.codec.encode_response(*data)


if __name__ == "__main__":
    sys.argv += f"--address 127.0.0.1 --port {PORT} --timeout 300000 --log-level error".split()
    server = Server()
    if "batch_sizes" in SETTINGS:
        batching = {"max_batch_size": max(SETTINGS["batch_sizes"]), "max_wait_time": 1}
        server.append_worker(Preprocess, num=WORKERS, route="/detect")
        server.append_worker(Infer, num=SETTINGS["process_count"], route="/detect", **batching)
        server.append_worker(Postprocess, num=max(1, WORKERS // 3), route="/detect")
    else:
        server.append_worker(Detect, num=WORKERS, route="/detect")
    server.run()
