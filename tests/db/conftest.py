import pytest


@pytest.fixture
def job(app):
    @app.task
    def job(n: int) -> None: ...

    return job
