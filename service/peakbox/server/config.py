"""Server configuration and its defaults."""

from dataclasses import dataclass, field

from peakbox.config import DEFAULT_HOST, DEFAULT_PORT, EngineConfig


@dataclass(frozen=True, kw_only=True)
class ServerConfig:
    host: str = DEFAULT_HOST
    port: int = DEFAULT_PORT
    default_model: str | None = None
    max_loaded_models: int | None = None  # default: every model is loaded at startup
    api_key: str | None = field(default=None, repr=False)
    allowed_hosts: tuple[str, ...] = ()
    cors_origins: tuple[str, ...] = ()
    workers: int = 1
    max_connections: int = 2048
    max_queue: int = 256
    max_body_mb: int = 200
    max_images: int = 1000
    max_memory_mb: int | None = None  # default: half of the process's memory limit
    upload_timeout: float = 30
    deadline: float = 60
    run_timeout: float = 300
    drain_delay: int = 0
    stop_timeout: int = 60
    log_requests: bool = True
    deepstack_limit: int | None = None  # default: only Frigate's requests are limited
    engine: EngineConfig = field(default_factory=EngineConfig)

    @property
    def max_shutdown_seconds(self) -> float:
        """The upper bound on the time from SIGTERM to process exit."""
        return self.drain_delay + self.stop_timeout + 5
