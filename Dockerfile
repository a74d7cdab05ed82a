# docker build --build-context model=out/model --tag boxaudit .
# Without that context the image has no model: mount one at /model.
FROM scratch AS model

FROM python:3.11-slim-bookworm
RUN apt-get update \
 && apt-get install -y --no-install-recommends openjdk-17-jre-headless libgomp1 libgl1 libglib2.0-0 tini \
 && rm -rf /var/lib/apt/lists/*
RUN useradd --uid 10001 --create-home boxaudit && install -d -o boxaudit /opt/weights

# For a GPU, build with an empty --build-arg TORCH_INDEX=, which takes torch from the default index.
ARG TORCH_INDEX=https://download.pytorch.org/whl/cpu
ARG EXTRAS=torchserve
RUN pip install --no-cache-dir ${TORCH_INDEX:+--index-url "$TORCH_INDEX"} torch torchvision
COPY . /src
RUN pip install --no-cache-dir "/src[$EXTRAS]"

COPY --from=model --chown=10001 / /model
USER 10001
WORKDIR /home/boxaudit
ENV HF_HOME=/opt/weights/huggingface BOXAUDIT_CACHE=/opt/weights/boxaudit
RUN boxaudit prefetch $(test -f /model/model.json && echo /model)

ENV HF_HUB_OFFLINE=1 BOXAUDIT_MODEL=/model BOXAUDIT_BACKEND=torchserve BOXAUDIT_HOST=0.0.0.0
EXPOSE 8000
ENTRYPOINT ["tini", "--", "boxaudit"]
CMD ["serve"]
