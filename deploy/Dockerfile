# One image for Ray's head, the workers and the gateways, with the plugins of deploy/plugins.txt in it.
# From the top of the checkout:
#
#   docker build --file deploy/Dockerfile --tag REGISTRY/tandem:0.2.0 .
#
# The default build of torch carries CUDA's libraries, so the image runs on GPU and CPU nodes alike. For a much
# smaller one that runs on CPUs only, pass --build-arg TORCH_INDEX_URL= with the address of PyTorch's CPU index.
ARG BASE=python:3.11-slim-bookworm

FROM ${BASE} AS build
# For plugins that come from a git URL or need compiling.
RUN apt-get update && apt-get install --yes --no-install-recommends build-essential git
ARG TORCH_INDEX_URL=""
COPY . /source
RUN PIP_NO_CACHE_DIR=1 /source/deploy/install /opt/tandem

FROM ${BASE}
# On a GPU, Triton compiles a small C module when a worker starts.
RUN apt-get update && apt-get install --yes --no-install-recommends gcc libc6-dev tini && rm -rf /var/lib/apt/lists/*
RUN useradd --uid 10001 --user-group --no-create-home --home-dir /home/tandem tandem
# Without ray_bootstrap_config.yaml, Ray's head asks the clouds' metadata services where it runs.
RUN mkdir -p /home/tandem && echo '{}' > /home/tandem/ray_bootstrap_config.yaml
RUN install --directory --owner 10001 --group 10001 /cache
# KubeRay can be set to start Ray from a login shell, which resets PATH.
RUN echo 'PATH=/opt/tandem/bin:$PATH' > /etc/profile.d/tandem.sh
COPY --from=build /opt/tandem /opt/tandem

# Only /cache and /tmp are written to, so the root file system can be read-only. With statistics off Ray still sends
# one report, unless its URL is none. Its actors would run at the low priority of nice 15.
ENV PATH=/opt/tandem/bin:/usr/local/bin:/usr/bin:/bin \
    HOME=/home/tandem \
    HF_HOME=/cache/huggingface \
    XDG_CACHE_HOME=/tmp/cache \
    CUDA_CACHE_PATH=/tmp/cache/cuda \
    TRITON_CACHE_DIR=/tmp/cache/triton \
    PYTHONUNBUFFERED=1 \
    RAY_USAGE_STATS_ENABLED=0 \
    RAY_USAGE_STATS_REPORT_URL=none \
    RAY_worker_niceness=0
USER 10001:10001
WORKDIR /home/tandem
EXPOSE 50051 8000
ENTRYPOINT ["/usr/bin/tini", "--"]
CMD ["tandem", "serve", "--host", "0.0.0.0"]
