# Both images. From the repository's root:
#
#   docker build -f docker/Dockerfile -t tensorwire:0.3.0-cpu .
#   docker build -f docker/Dockerfile -t tensorwire:0.3.0-cuda --build-arg EXTRAS=cpu,cuda13 .
#
# The CUDA libraries come as wheels, so neither image needs more of its base than Python.
ARG BASE_IMAGE=python:3.11-slim-bookworm

FROM ${BASE_IMAGE} AS build
ARG EXTRAS=cpu
RUN python3 -m venv /opt/tensorwire
COPY pyproject.toml README.md /source/
COPY protos /source/protos
COPY client /source/client
COPY server /source/server
# The optional secret `pip-ca` is a bundle of certificate authorities, for a private index or proxy.
RUN --mount=type=secret,id=pip-ca \
    if [ -s /run/secrets/pip-ca ]; then export PIP_CERT=/run/secrets/pip-ca; fi \
    && /opt/tensorwire/bin/pip install --no-cache-dir "/source[${EXTRAS}]"

FROM ${BASE_IMAGE}
RUN useradd --uid 10001 --user-group --no-create-home --home-dir /cache tensorwire \
    && install --directory --mode 750 --owner tensorwire --group tensorwire /data /cache
COPY --from=build /opt/tensorwire /opt/tensorwire

# Numba, CuPy and the driver keep their kernels under HOME, and CuPy compiles in TMPDIR. Health has
# a plaintext port of its own, so that one check serves whatever guards the main port. GKE mounts
# the GPU driver's libraries in a folder that it leaves to the image to put on the library path.
ENV PATH=/opt/tensorwire/bin:/usr/local/bin:/usr/bin:/bin \
    LD_LIBRARY_PATH=/usr/local/nvidia/lib64 \
    HOME=/cache \
    TMPDIR=/cache \
    TENSORWIRE_LISTEN=0.0.0.0:50051 \
    TENSORWIRE_HEALTH_LISTEN=127.0.0.1:50052 \
    TENSORWIRE_DATA_DIR=/data

# A number, since Kubernetes cannot tell from a name that the user is not root.
USER 10001:10001
VOLUME ["/data", "/cache"]
EXPOSE 50051
# The start period leaves time for a large data folder, or for --warm with an empty cache.
# Swarm restarts a container that fails this, which would not help a replica that lags.
HEALTHCHECK --interval=30s --timeout=10s --start-period=10m \
    CMD ["tensorwire", "health", "--liveness"]
ENTRYPOINT ["tensorwire-server"]
