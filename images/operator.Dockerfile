# The operator, without TensorFlow. Build from the repository's root, or use images/build.sh.
ARG BASE=python:3.11-slim-bookworm

FROM ${BASE} AS installer
RUN python -m pip install --no-cache-dir --target /uv uv

FROM ${BASE}
ENV UV_SYSTEM_PYTHON=1 UV_NO_CACHE=1 UV_COMPILE_BYTECODE=1
COPY pyproject.toml constraints.txt /tmp/pins/
RUN --mount=from=installer,source=/uv,target=/uv \
    printf '%s\n' tensorflow keras pillow pymemcache >/tmp/pins/unused.txt \
    && /uv/bin/uv pip install -r /tmp/pins/pyproject.toml -c /tmp/pins/constraints.txt --excludes /tmp/pins/unused.txt \
    && useradd --uid 65532 --home-dir /tmp layerwise
RUN --mount=from=installer,source=/uv,target=/uv --mount=target=/source /uv/bin/uv pip install --no-deps /source

# USER gives a name to a uid that has no passwd entry, as on OpenShift. kopf needs one.
ENV USER=layerwise HOME=/tmp PYTHONUNBUFFERED=1
USER 65532:65532
ENTRYPOINT ["layerwise", "operator"]
