# Targets: cpu (the default), cuda and export. Build from the repository's root, as in:
#   docker build -f docker/Dockerfile --target cpu -t peakbox:cpu .

ARG BASE=python:3.14-slim

FROM ${BASE} AS base
RUN useradd --uid 1000 --user-group --home-dir /tmp --no-create-home peakbox \
    && install -d -o peakbox -g peakbox /data /models
ENV PATH=/opt/peakbox/bin:${PATH} PEAKBOX_HOME=/data


FROM base AS source
# Peakbox itself is a local directory, to which PIP_ONLY_BINARY does not apply.
ENV PIP_NO_CACHE_DIR=1 PIP_ONLY_BINARY=:all:
RUN python3 -m venv /opt/peakbox
WORKDIR /src
COPY . .


# The one stage with torch. It exports users' checkpoints.
FROM source AS export
ARG PIP_EXTRA_INDEX_URL
RUN pip install --constraint constraints.txt ".[cpu,export,heic]"
# torch looks up the user name, and `--user` may give a UID that has none.
ENV USER=peakbox HOME=/tmp
USER 1000:1000
WORKDIR /models
ENTRYPOINT ["peakbox", "export"]


FROM source AS cpu-packages
# Delete unused files: the libraries' tests, ONNX Runtime's C library, and OpenVINO's
# telemetry package and its plugins for GPUs and NPUs.
RUN pip install --no-compile --constraint constraints.txt ".[cpu,heic,tracing,video]" \
    && pip uninstall --yes openvino-telemetry pip setuptools \
    && find /opt/peakbox \( -name tests -o -name "libonnxruntime.so.*" \
        -o -name "libopenvino_intel_[gn]pu_plugin.so" -o -path "*/openvino/libs/cache.json" \) \
        -prune -exec rm -r {} +


FROM cpu-packages AS default-model
USER 1000:1000
RUN HOME=/tmp peakbox pull detr-resnet-50


FROM source AS cuda-packages
ARG CUDA=13
# CUDA and cuDNN come as wheels. ONNX Runtime 1.26 is the last series built for CUDA 12.
RUN case "${CUDA}" in \
        13) set -- ".[gpu,heic,tracing,video]" ;; \
        12) set -- ".[tools,heic,tracing,video]" "onnxruntime-gpu[cuda,cudnn]==1.26.*" \
            && sed -i /^onnxruntime-gpu==/d constraints.txt ;; \
        *) echo "CUDA must be 12 or 13, not ${CUDA}." >&2 && exit 1 ;; \
    esac \
    && pip install --no-compile --constraint constraints.txt "$@" \
    && pip uninstall --yes pip setuptools


FROM base AS server
COPY --from=default-model /data/models/detr-resnet-50.onnx /opt/default/
COPY --chmod=644 docker/healthcheck.py /opt/
ENV PEAKBOX_HOST=0.0.0.0 \
    PEAKBOX_PORT=8000 \
    PEAKBOX_MODELS=/models \
    PEAKBOX_FALLBACK_MODEL=/opt/default/detr-resnet-50.onnx \
    PYTHONPYCACHEPREFIX=/tmp/bytecode
USER 1000:1000
VOLUME /data
EXPOSE 8000
# A model's first start on a CPU includes autotuning.
HEALTHCHECK --interval=10s --timeout=10s --start-period=10m CMD ["python", "/opt/healthcheck.py"]
ENTRYPOINT ["peakbox"]
CMD ["serve"]


FROM server AS cuda
COPY --from=cuda-packages /opt/peakbox /opt/peakbox
# Some clusters mount the driver at /usr/local/nvidia, without updating the linker cache.
ENV PEAKBOX_DEVICE=cuda \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility \
    LD_LIBRARY_PATH=/usr/local/nvidia/lib64


FROM server AS cpu
COPY --from=cpu-packages /opt/peakbox /opt/peakbox
