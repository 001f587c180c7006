# The operator's image. `shunter install --image` takes its name.
ARG BASE=python:3.11-slim

FROM ${BASE} AS build
COPY pyproject.toml LICENSE README.md requirements/pins.txt /source/
COPY src /source/src
RUN python -m venv /opt/shunter \
    && PIP_CONSTRAINT=/source/pins.txt /opt/shunter/bin/pip install --no-cache-dir "/source[grpc,kubernetes,profile,tune]" \
    && /opt/shunter/bin/pip uninstall --yes pip

FROM ${BASE}
COPY --from=build /opt/shunter /opt/shunter
ENV PATH=/opt/shunter/bin:$PATH
USER 65532:65532
ENTRYPOINT ["shunter"]
CMD ["operator"]
