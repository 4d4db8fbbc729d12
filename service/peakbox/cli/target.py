"""The inference target of `detect` and `eval`: remote servers, or an in-process model."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from peakbox.cli.output import console
from peakbox.cli.serve import pull_if_missing
from peakbox.config import DEFAULT_URL, DeviceChoice
from peakbox.store.locate import SHIPPED_MODELS, get_pulled_model_path
from peakbox.store.zoo import ZOO

if TYPE_CHECKING:
    from peakbox import Client, Detector


def _create_target_option(help_text: str, **kwargs: Any) -> Any:
    return typer.Option(help=help_text, rich_help_panel="Inference target", **kwargs)


Urls = Annotated[
    list[str] | None,
    _create_target_option(f"Server URL. Repeatable. Default: {DEFAULT_URL}.", envvar="PEAKBOX_URL"),
]
Model = Annotated[
    str | None,
    _create_target_option(
        "A model on the server; or, without --url, a file or pulled model to run in-process."
    ),
]
Revision = Annotated[
    str | None,
    _create_target_option("Fail unless the model has this revision, or SHA-256.", metavar="HASH"),
]
ApiKey = Annotated[
    str | None, _create_target_option("The server's API key.", envvar="PEAKBOX_API_KEY")
]
Device = Annotated[DeviceChoice, _create_target_option("Device for an in-process model.")]
Concurrency = Annotated[int, _create_target_option("In-flight images per server.", min=1, max=4096)]
Wait = Annotated[
    float, _create_target_option("Seconds to retry connecting to an unavailable server.", min=0)
]
Timeout = Annotated[
    float, _create_target_option("Request timeout in seconds, including 429 retries.", min=1)
]
MinScore = Annotated[float | None, typer.Option(min=0, max=1, help="Confidence threshold.")]
ClassMinScores = Annotated[
    str | None,
    typer.Option(metavar="CLASS:SCORE,...", help="Confidence thresholds by class."),
]
Iou = Annotated[float | None, typer.Option(min=0, max=1, help="NMS IoU threshold; 1 disables NMS.")]
Tile = Annotated[int | None, typer.Option(help="Tile size in pixels, for sliced inference.")]

DEFAULT_CONCURRENCY = 32  # fills the client's request batches, which minimizes the cost per image
DEFAULT_RECONNECT_SECONDS, DEFAULT_TIMEOUT_SECONDS = 120, 600


def open_target(
    urls: list[str] | None,
    model: str | None,
    device: DeviceChoice,
    api_key: str | None,
    *,
    revision: str | None = None,
    concurrency: int = DEFAULT_CONCURRENCY,
    wait: float = DEFAULT_RECONNECT_SECONDS,
    timeout: float = DEFAULT_TIMEOUT_SECONDS,
    target_latency: float = 0,
) -> "Client | Detector":
    if not urls and model is not None and _is_local(model):
        from peakbox.detector import Detector
        from peakbox.system.tuning import tune_process

        tune_process()
        pull_if_missing(model)
        with console.status("Loading. A model's first start on a machine takes longer."):
            return Detector(model, revision=revision, device=device, target_latency=target_latency)
    from peakbox.client.sync import Client

    return Client(
        urls or DEFAULT_URL,
        model=model,
        revision=revision,
        api_key=api_key,
        timeout=timeout,
        reconnect=wait,
        concurrency=concurrency,
    )


def _is_local(model: str) -> bool:
    is_file = model.lower().endswith(".onnx") or Path(model).is_file()
    return (
        is_file or model in ZOO or model in SHIPPED_MODELS or get_pulled_model_path(model).is_file()
    )
