"""The Prefect flows, a file each, with the list of stages and the config that they share."""
