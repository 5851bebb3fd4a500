FROM python:3.15-slim
WORKDIR /srv/pgtasks
COPY pyproject.toml setup.py pytest_pgtasks.py README.md LICENSE ./
COPY migrations migrations
COPY pgtasks pgtasks
RUN pip install --no-cache-dir ".[web]" && useradd --create-home worker
USER worker
WORKDIR /home/worker
ENTRYPOINT ["pgtasks"]
