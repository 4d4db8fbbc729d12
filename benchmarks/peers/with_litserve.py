import litserve
from fastapi import Response
from handler import PORT, WORKERS, Handler


class Detect(litserve.LitAPI):
    def setup(self, device):
        self.handler = Handler()

    def decode_request(self, request):
        return request["image"].file.read()

    def predict(self, jpeg):
        return self.handler(jpeg)

    def encode_response(self, output):
        return Response(output, media_type="application/json")


if __name__ == "__main__":
    server = litserve.LitServer(
        Detect(api_path="/detect"), accelerator="cpu", workers_per_device=WORKERS, timeout=False
    )
    server.run("127.0.0.1", PORT, num_api_servers=1, log_level="error", generate_client_file=False)
