# One image for every role, which the command selects. See docs/how-to/deployment.md.
FROM python:3.11-slim-bookworm AS build
WORKDIR /source
COPY requirements/runtime.lock requirements/
RUN python -m venv /opt/venv
RUN /opt/venv/bin/pip install --no-cache-dir --require-hashes --only-binary :all: -r requirements/runtime.lock
COPY . .
RUN /opt/venv/bin/pip install --no-cache-dir --no-deps . && /opt/venv/bin/pip check

FROM python:3.11-slim-bookworm
RUN useradd --uid 10001 --user-group --create-home projections
COPY --from=build /opt/venv /opt/venv
ENV PATH=/opt/venv/bin:$PATH PYTHONUNBUFFERED=1
WORKDIR /home/projections
USER 10001
CMD ["projections", "--help"]
