"""Alembic's entry point. The caller supplies a connection whose transaction it commits or rolls back."""

from alembic import context

context.configure(
    connection=context.config.attributes["connection"],
    version_table=context.config.attributes["version_table"],
)
context.run_migrations()
