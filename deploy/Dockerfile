# From the repository's root: docker build -f deploy/Dockerfile --build-arg EXTRAS=tpu -t paxml-moe .
# Not run: no image has been built from this file. The tests build a wheel from what it copies.
FROM python:3.12-slim

# Any of cuda, cuda13, tpu and wandb, with commas between them.
ARG EXTRAS=cuda

COPY setup.py pyproject.toml README.md /source/
COPY paxml_moe /source/paxml_moe
COPY layers /source/layers
COPY tasks /source/tasks
COPY experiments /source/experiments
RUN pip install --no-cache-dir "/source[${EXTRAS}]" && rm -r /source

WORKDIR /work
# With no shell in between, SIGTERM reaches the launcher, which saves before it exits.
ENTRYPOINT ["paxml-moe"]
