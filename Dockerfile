# Unbuilt: no container engine has run this file yet. docs/operations.md says how to use it.

FROM rust:1.95-bookworm AS build
WORKDIR /source
COPY . .
RUN cargo build --release --locked --package apogee-broker && mkdir /data

FROM debian:bookworm-slim
COPY --from=build /source/target/release/apogee /usr/local/bin/apogee
COPY --from=build --chown=65532:65532 /data /data
USER 65532:65532
# Beyond loopback, the broker starts only once it has a user or is told to allow anonymous clients.
ENV APOGEE_DATA=/data \
    APOGEE_GRPC=0.0.0.0:8081 \
    APOGEE_REMOTING=0.0.0.0:9876 \
    APOGEE_HTTP=0.0.0.0:8082
VOLUME /data
EXPOSE 8081 9876 8082
ENTRYPOINT ["apogee"]
CMD ["serve"]
