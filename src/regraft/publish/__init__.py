"""Copies that outlive the machine: published grafts, the backup, and the release that they earn."""
