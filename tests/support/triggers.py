"""User-defined triggers that make statements fail for selected rows."""

import secrets

RAISE = "RAISE EXCEPTION 'refused by the test'"


def create_trigger(sql, event, condition, action=RAISE, table="tasks"):
    """Run `action` before `event` on rows that meet `condition`. Return a function to drop it."""
    name = f"refuse_{secrets.token_hex(4)}"
    sql(f"""
        CREATE FUNCTION {{schema}}.{name}() RETURNS trigger LANGUAGE plpgsql
        AS $$ BEGIN {action}; RETURN coalesce(NEW, OLD); END $$;
        CREATE TRIGGER {name} BEFORE {event} ON {{schema}}.{table}
        FOR EACH ROW WHEN ({condition}) EXECUTE FUNCTION {{schema}}.{name}()
    """)
    return lambda: sql(f"DROP TRIGGER {name} ON {{schema}}.{table}")
