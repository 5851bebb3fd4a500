"""The example application that `pgtasks demo` runs."""
