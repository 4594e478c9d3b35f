# The image of the inspect, chief, worker and server pods. Build from the repository's root, or use images/build.sh.
ARG BASE=python:3.11-slim-bookworm

FROM ${BASE} AS installer
RUN python -m pip install --no-cache-dir --target /uv uv

FROM ${BASE}
# All tasks of a job need the same build, so the default serves GPU and CPU nodes alike.
ARG TENSORFLOW=tensorflow[and-cuda]
ENV UV_SYSTEM_PYTHON=1 UV_NO_CACHE=1 UV_COMPILE_BYTECODE=1
COPY pyproject.toml constraints.txt /tmp/pins/
RUN --mount=from=installer,source=/uv,target=/uv \
    printf '%s\n' kopf kubernetes >/tmp/pins/unused.txt \
    && /uv/bin/uv pip install "${TENSORFLOW}" \
        -r /tmp/pins/pyproject.toml -c /tmp/pins/constraints.txt --excludes /tmp/pins/unused.txt \
    && useradd --uid 65532 --home-dir /tmp layerwise
RUN --mount=from=installer,source=/uv,target=/uv --mount=target=/source /uv/bin/uv pip install --no-deps /source

ENV USER=layerwise HOME=/tmp PYTHONUNBUFFERED=1
USER 65532:65532
CMD ["layerwise", "--help"]
