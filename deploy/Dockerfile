# An image of the Fashion-MNIST example. From the repository's root:
#   docker build -f deploy/Dockerfile -t limber-fashion-mnist .

ARG BASE=debian:bookworm-slim

FROM $BASE AS build
WORKDIR /src
COPY scripts/install-packages scripts/
COPY scripts/packages scripts/packages
RUN scripts/install-packages build
COPY . .
# The image may run on other processors than the one that builds it.
RUN cmake --preset default -DLIMBER_BUILD_TESTS=OFF -DLIMBER_EXAMPLES_NATIVE=OFF \
 && cmake --build build --target fashion_mnist limber
# The packages of the shared libraries that the programs load.
RUN ldd build/bin/fashion_mnist build/bin/limber | sed -nE 's|.*=> (/usr)?(/[^ ]*) .*|*\2|p' \
  | xargs dpkg-query --search | cut -d: -f1 | sort -u >libraries.txt

FROM $BASE
COPY --from=build /src/libraries.txt /tmp/
RUN apt-get update \
 && xargs apt-get install -y --no-install-recommends dataset-fashion-mnist python3 </tmp/libraries.txt \
 && rm -rf /var/lib/apt/lists/*
COPY --from=build /src/build/bin/fashion_mnist /src/build/bin/limber /usr/local/bin/
COPY deploy/limber-pod /usr/local/bin/
USER 1000:1000
# The trainer is PID 1, which loses a signal that has no handler yet, unless the signal is blocked.
# limber::run unblocks these once it handles them.
ENTRYPOINT ["env", "--block-signal=TERM,INT,USR1", "fashion_mnist"]
