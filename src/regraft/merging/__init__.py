"""Grafts every checkpoint under ROOT as it becomes complete. Knows no Prefect: flows hand it their tasks."""
