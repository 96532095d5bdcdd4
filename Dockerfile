FROM docker.io/library/rust:1.95-bookworm AS builder
WORKDIR /src
COPY . .
# Naming the target keeps crt-static away from procedural macros, which cannot be linked that way.
RUN target="$(rustc --print host-tuple)" \
    && RUSTFLAGS="-C target-feature=+crt-static" \
       cargo build --release --locked --package regcred --bin regcred --target "$target" \
    && install -D "target/$target/release/regcred" out/regcred

FROM scratch
ARG VERSION=0.2.0
ARG REVISION=""
ARG SOURCE=""
LABEL org.opencontainers.image.title="regcred" \
      org.opencontainers.image.description="A Kubernetes operator that keeps every pod able to pull from private registries" \
      org.opencontainers.image.licenses="Apache-2.0" \
      org.opencontainers.image.version="$VERSION" \
      org.opencontainers.image.revision="$REVISION" \
      org.opencontainers.image.source="$SOURCE"
COPY --from=builder /etc/ssl/certs/ca-certificates.crt /etc/ssl/certs/ca-certificates.crt
COPY --from=builder /src/out/regcred /regcred
COPY LICENSE /LICENSE
# A number, so that the kubelet can check runAsNonRoot.
USER 65532:65532
EXPOSE 8080 9443
ENTRYPOINT ["/regcred"]
CMD ["run"]
