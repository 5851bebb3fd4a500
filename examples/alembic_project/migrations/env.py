import os

from alembic import context
from models import Base
from sqlalchemy import NullPool, create_engine

from pgtasks.migrations import include_name


def run_migrations(**target):
    context.configure(
        target_metadata=Base.metadata,
        include_schemas=True,
        include_name=include_name,  # needed only with include_schemas=True
        **target,
    )
    with context.begin_transaction():
        context.run_migrations()


if context.is_offline_mode():
    run_migrations(dialect_name="postgresql", literal_binds=True)
else:
    with create_engine(os.environ["DATABASE_URL"], poolclass=NullPool).connect() as connection:
        run_migrations(connection=connection)
