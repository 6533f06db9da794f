# The same Debian release as the build's, with its C library and CA certificates, and no shell.
ARG BASE=gcr.io/distroless/cc-debian12:nonroot

FROM rust:1.95-bookworm AS build
WORKDIR /src
COPY . .
# Cache mounts are not part of the layer, so the binaries are copied out of them.
RUN --mount=type=cache,target=/usr/local/cargo/registry,sharing=locked \
    --mount=type=cache,target=/src/target,sharing=locked \
    cargo build --locked --release --package eddyline --package eddyline-operator \
    && install -D --strip --target-directory /out target/release/eddyline target/release/eddyline-operator \
    && mkdir /data

FROM $BASE
LABEL org.opencontainers.image.title="Eddyline" \
      org.opencontainers.image.description="A streaming table store, and its Kubernetes operator" \
      org.opencontainers.image.licenses="Apache-2.0"
COPY --from=build /out/ /usr/local/bin/
COPY --from=build --chown=65532:65532 /data /data
COPY LICENSE /usr/share/doc/eddyline/
USER 65532:65532
WORKDIR /data
EXPOSE 5432 8740 8741
ENTRYPOINT ["eddyline"]
CMD ["--help"]
