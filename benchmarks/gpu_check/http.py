"""The responses of a multi-worker server to many concurrent clients."""

from contextlib import AbstractContextManager
from functools import partial
from pathlib import Path

from benchmarks import servers
from benchmarks.gpu_check.compare import compute_expected_response, to_candidates, verify_close
from benchmarks.gpu_check.setup import Checks, ReferenceImage, Setup
from benchmarks.load import RequestImage, run_load

_REQUESTS_PER_CLIENT = {"cuda": 8, "cpu": 4}


def list_checks(model: str, setup: Setup) -> Checks:
    for precision in ("tf32", "fp16"):
        yield precision, partial(check_responses, model, precision, setup)


def check_responses(model: str, precision: str, setup: Setup) -> str:
    test_images, card = setup.load_test_images(model), setup.read_card(model)
    clients = 4 * setup.max_batch
    requests = clients * _REQUESTS_PER_CLIENT[setup.device]
    with serve_model(setup.get_model_path(model, precision), test_images[0], setup) as server:
        run = run_load(
            server.endpoint,
            [to_request_image(test_image) for test_image in test_images],
            clients,
            requests,
        )
    expected = [compute_expected_response(test_image, card) for test_image in test_images]
    min_agreement = min(
        verify_close(to_candidates(detections), expected[index % len(test_images)])
        for index, detections in enumerate(run.detections)
    )
    return f"{requests} responses, at least {min_agreement:.0%} of the best boxes"


def serve_model(
    path: Path, test_image: ReferenceImage, setup: Setup
) -> AbstractContextManager[servers.RunningServer]:
    launch = servers.create_peakbox_launch(path, 0, [*setup.get_server_options(), "--workers", "2"])
    log_path = setup.get_log_path("server", path.parent.name, path.stem)
    return servers.run_server(launch, to_request_image(test_image), failure_log_path=log_path)


def to_request_image(test_image: ReferenceImage) -> RequestImage:
    return RequestImage(test_image.data, test_image.preprocessed.transform.image_size)
