# The image for `spanloom submit` on Kubernetes, and for `spanloom serve`: docker build --tag REGISTRY/spanloom:TAG .
FROM python:3.12-slim

# torch's wheel brings CUDA, and the node its driver. Compiling needs a C++ compiler, and archives may need rclone.
RUN apt-get update \
 && apt-get install --yes --no-install-recommends g++ rclone \
 && rm -rf /var/lib/apt/lists/*

# GKE mounts the node's driver here, and leaves it to the image to find it.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib:/usr/local/nvidia/lib64 \
    PATH=$PATH:/usr/local/nvidia/bin

COPY pyproject.toml README.md LICENSE /opt/spanloom/
COPY src /opt/spanloom/src
RUN pip install --no-cache-dir "/opt/spanloom[gcs,http,s3,serve,wandb]"

CMD ["spanloom", "--help"]
