import time


def wait_until(predicate, timeout=20):
    """Poll `predicate` until it returns a truthy value, and return that value."""
    deadline = time.monotonic() + timeout
    while not (value := predicate()):
        if time.monotonic() > deadline:
            raise AssertionError(f"predicate still returns {value!r} after timeout ({timeout} s)")
        time.sleep(0.02)
    return value
