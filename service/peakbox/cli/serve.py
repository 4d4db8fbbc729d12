"""`peakbox serve`."""

import ipaddress
import os
import shlex
import socket
import subprocess
import sys
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any
from urllib.parse import quote

import typer

from peakbox.cli.output import print_message
from peakbox.cli.pull import find_pulled_model_defect
from peakbox.config import BackendChoice, DeviceChoice, EngineConfig
from peakbox.errors import BadParameter
from peakbox.server.config import ServerConfig
from peakbox.store.locate import get_pulled_model_path
from peakbox.store.zoo import DEFAULT_MODEL, ZOO

if TYPE_CHECKING:
    from peakbox.server.models.registry import ModelRegistry


def _create_option(name: str, help_text: str, panel: str | None = None, **kwargs: Any) -> Any:
    return typer.Option(envvar=f"PEAKBOX_{name}", help=help_text, rich_help_panel=panel, **kwargs)


def serve(
    models: Annotated[
        list[str] | None,
        typer.Argument(
            envvar="PEAKBOX_MODELS",
            help=f"Model files, model directories, or names to pull. Default: {DEFAULT_MODEL}.",
        ),
    ] = None,
    host: Annotated[
        str, _create_option("HOST", "Bind address. 0.0.0.0 exposes the server to the network.")
    ] = ServerConfig.host,
    port: Annotated[
        int, _create_option("PORT", "Port to listen on. 0 picks a free one.", min=0, max=65535)
    ] = ServerConfig.port,
    default_model: Annotated[
        str | None,
        _create_option("DEFAULT_MODEL", "The model for requests that do not specify one."),
    ] = None,
    fallback_model: Annotated[
        str | None,
        _create_option("FALLBACK_MODEL", "Served while the model directories are empty."),
    ] = None,
    max_loaded_models: Annotated[
        int | None,
        _create_option(
            "MAX_LOADED_MODELS",
            "Load models on demand, and keep at most this many. Default: load all at startup.",
            min=1,
        ),
    ] = None,
    api_key: Annotated[
        str | None,
        _create_option("API_KEY", "Require this key. The variable keeps it out of `ps`."),
    ] = None,
    allowed_hosts: Annotated[
        list[str] | None,
        _create_option(
            "ALLOWED_HOSTS", "Host headers accepted without an API key, besides loopback."
        ),
    ] = None,
    cors_origins: Annotated[
        list[str] | None,
        _create_option("CORS_ORIGINS", "Origins whose pages may call the server, or * for any."),
    ] = None,
    deepstack_limit: Annotated[
        int | None,
        _create_option(
            "DEEPSTACK_LIMIT", "Maximum DeepStack predictions. Default: 20 for Frigate only.", min=1
        ),
    ] = ServerConfig.deepstack_limit,
    device: Annotated[
        DeviceChoice,
        _create_option("DEVICE", "Inference device. cuda has no CPU fallback.", "Device"),
    ] = EngineConfig.device,
    threads: Annotated[
        int | None,
        _create_option("THREADS", "CPU cores to use. Default: all available.", "Device", min=1),
    ] = None,
    workers: Annotated[
        int | None,
        _create_option(
            "WORKERS", "HTTP and decoding processes. Default: automatic.", "Device", min=1, max=256
        ),
    ] = None,
    max_batch: Annotated[
        int | None,
        _create_option(
            "MAX_BATCH",
            "Dynamic batching limit. Default: up to 16 on CUDA, 1 on a CPU.",
            "Device",
            min=1,
            max=256,
        ),
    ] = None,
    tf32: Annotated[
        bool, _create_option("TF32", "Allow TF32 for float32 multiplication on a GPU.", "Device")
    ] = EngineConfig.tf32,
    bf16: Annotated[
        bool, _create_option("BF16", "Allow bfloat16 on a CPU, if the AP drop is small.", "Device")
    ] = EngineConfig.bf16,
    fp16: Annotated[
        bool, _create_option("FP16", "Allow float16 on a GPU, if the AP drop is small.", "Device")
    ] = EngineConfig.fp16,
    rewrite: Annotated[
        bool, _create_option("REWRITE", "Autotune each graph for this device, once.", "Device")
    ] = EngineConfig.rewrite,
    backend: Annotated[
        BackendChoice,
        _create_option("BACKEND", "The CPU runtime. Naming one makes replicas alike.", "Device"),
    ] = EngineConfig.backend,
    max_queue: Annotated[
        int,
        _create_option("MAX_QUEUE", "In-flight requests per model; more get 429.", "Limits", min=1),
    ] = ServerConfig.max_queue,
    max_connections: Annotated[
        int,
        _create_option("MAX_CONNECTIONS", "Above this, idle connections close.", "Limits", min=4),
    ] = ServerConfig.max_connections,
    max_body_mb: Annotated[
        int, _create_option("MAX_BODY_MB", "Maximum request body size.", "Limits", min=1)
    ] = ServerConfig.max_body_mb,
    max_images: Annotated[
        int, _create_option("MAX_IMAGES", "Maximum images per request.", "Limits", min=1)
    ] = ServerConfig.max_images,
    upload_timeout: Annotated[
        float,
        _create_option(
            "UPLOAD_TIMEOUT", "Idle timeout for uploads, in seconds.", "Limits", min=0.1
        ),
    ] = ServerConfig.upload_timeout,
    max_pixels: Annotated[
        int, _create_option("MAX_PIXELS", "Maximum pixels per image.", "Limits", min=1)
    ] = EngineConfig.max_pixels,
    max_memory_mb: Annotated[
        int | None,
        _create_option(
            "MAX_MEMORY_MB", "For in-flight requests. Default: half of RAM.", "Limits", min=1
        ),
    ] = None,
    deadline: Annotated[
        float,
        _create_option(
            "DEADLINE", "Maximum queue time per image, in seconds.", "Limits", min=0.001
        ),
    ] = ServerConfig.deadline,
    run_timeout: Annotated[
        float, _create_option("RUN_TIMEOUT", "Inference timeout, in seconds.", "Operation", min=0.1)
    ] = ServerConfig.run_timeout,
    drain_delay: Annotated[
        int,
        _create_option(
            "DRAIN_DELAY", "Seconds to keep serving, unready, at shutdown.", "Operation", min=0
        ),
    ] = ServerConfig.drain_delay,
    stop_timeout: Annotated[
        int,
        _create_option(
            "STOP_TIMEOUT", "Graceful shutdown timeout, in seconds.", "Operation", min=0
        ),
    ] = ServerConfig.stop_timeout,
    log_requests: Annotated[
        bool,
        _create_option(
            "LOG_REQUESTS", "Log successful requests as well as failed ones.", "Operation"
        ),
    ] = ServerConfig.log_requests,
) -> None:
    """Serve object detection models over HTTP."""
    from peakbox.engine.devices import select_device
    from peakbox.server import run
    from peakbox.server.access import normalize_origin
    from peakbox.server.models.repository import ModelRepository
    from peakbox.server.workers import compute_default_worker_count, serve_with_workers

    selected_device = select_device(device)
    workers = workers or compute_default_worker_count(
        selected_device.gpu_count, threads, max_memory_mb
    )
    names = models or [DEFAULT_MODEL]
    # A first-time user should not wait for autotuning. Other models are ready only at full speed.
    serves_default = DEFAULT_MODEL in (*names, Path(fallback_model or "").stem)
    config = ServerConfig(
        host=host,
        port=port,
        default_model=default_model,
        max_loaded_models=max_loaded_models,
        api_key=_validate_api_key(api_key),
        allowed_hosts=_parse_allowed_hosts(allowed_hosts or []),
        cors_origins=tuple(map(normalize_origin, _split_list(cors_origins or []))),
        workers=workers,
        max_queue=max_queue,
        max_connections=max_connections,
        max_body_mb=max_body_mb,
        max_images=max_images,
        max_memory_mb=max_memory_mb,
        upload_timeout=upload_timeout,
        deadline=deadline,
        run_timeout=run_timeout,
        drain_delay=drain_delay,
        stop_timeout=stop_timeout,
        log_requests=log_requests,
        deepstack_limit=deepstack_limit,
        engine=EngineConfig(
            device=device,
            threads=threads,
            max_batch=max_batch,
            tf32=tf32,
            bf16=bf16,
            fp16=fp16,
            rewrite=rewrite,
            background_autotune_model=DEFAULT_MODEL if serves_default else None,
            backend=backend,
            max_pixels=max_pixels,
        ),
    )
    # Validate the configuration and bind the port before any download.
    print_message(
        f"Using {'CUDA' if selected_device.gpu_count else 'the CPU'}: {selected_device.reason}."
    )
    with run.create_listener(host, port) as listener:
        for name in names:
            pull_if_missing(name)
        repository = ModelRepository.from_arguments(names, fallback_model)
        if fallback_model and not repository.list_entries():
            pull_if_missing(fallback_model)
        repository.validate(default_model)
        address, port = listener.getsockname()[:2]
        print_network_exposure(address, port, bool(config.api_key))
        local_host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(address, host)
        on_ready = partial(_print_ready_message, _format_url(local_host, port), config)
        print_message("Loading. A model's first start on a machine takes longer than later ones.")
        if workers == 1:
            run.serve(repository, config, listener, on_ready)
        else:
            serve_with_workers(repository, config, listener, on_ready)


def _validate_api_key(api_key: str | None) -> str | None:
    if api_key is None:
        # Typer treats an empty variable as unset
        api_key = os.environ.get("PEAKBOX_API_KEY")
    if api_key is None:
        return None
    if not api_key.strip():
        raise BadParameter(
            "The API key is set but blank, so the server would be open to all. "
            "Give PEAKBOX_API_KEY or --api-key a value, or unset it to serve without a key."
        )
    return api_key.strip()  # a secret read from a file ends in a newline


def _split_list(values: list[str]) -> tuple[str, ...]:
    """Flatten a repeated option's values, each of which may be a comma-separated list."""
    return tuple(",".join(values).replace(",", " ").split())


def _parse_allowed_hosts(values: list[str]) -> tuple[str, ...]:
    from peakbox.server.access import ANY_HOST, parse_hostname

    names = _split_list(values)
    for name in names:
        if not parse_hostname(name) or ("*" in name and name != ANY_HOST):
            raise BadParameter(f"--allowed-hosts takes whole host names, or * for any, not {name}.")
    return names


def print_network_exposure(address: str, port: int, requires_api_key: bool) -> None:
    """Print the bound address unless it is loopback, and warn if it needs no API key."""
    ip_address = ipaddress.ip_address(address)
    if ip_address.is_loopback:
        return
    message = f"Listening on {_format_url(address, port)}"
    if ip_address.is_unspecified:
        message += f", every network interface of {socket.gethostname()}"
    print_message(f"{message}.")
    if not requires_api_key:
        print_message(
            "Warning: there is no API key, so anyone who can reach this port can use the server. "
            "Set PEAKBOX_API_KEY, or use --host 127.0.0.1.",
            style="yellow",
        )


def _print_ready_message(url: str, config: ServerConfig, models: "ModelRegistry") -> None:
    infos = models.list_model_info()
    for name, cause in models.load_errors.items():
        print_message(f"Not serving {name}: {cause}".replace("\n", "\\n"), style="yellow")
    if limit := config.max_loaded_models:
        print_message(f"Models load on demand: {len(infos)} found, at most {limit} loaded.")
    for info in () if limit else infos:
        print_message(f"Serving {info.name} on {info.device}, {info.graph}.".replace("\n", "\\n"))
    query = "" if models.default else f"?model={quote(infos[0].name)}"
    auth_option = '-H "Authorization: Bearer $PEAKBOX_API_KEY" ' * bool(config.api_key)
    print_message(f"Ready at {url}. Open that in a browser, or send an image:", style="green")
    print_message(
        f"  curl {auth_option}--data-binary @photo.jpg {shlex.quote(f'{url}/v1/detect{query}')}"
    )


def pull_if_missing(name: str) -> None:
    """Pull zoo model `name` if it is missing or has a known defect.

    If replacing a defective copy fails, that copy is served with a warning.
    """
    if name not in ZOO or Path(name).exists():
        return
    is_stored = get_pulled_model_path(name).is_file()
    if is_stored and not find_pulled_model_defect(name):
        return
    # Use a subprocess, so that the server process never imports torch.
    process = subprocess.Popen([sys.executable, "-P", "-m", "peakbox", "pull", name])
    try:
        if process.wait() and not is_stored:
            raise typer.Exit(1)
    finally:
        process.terminate()
        process.wait()


def _format_url(host: str, port: int) -> str:
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
