"""The model registry's logs. Each model has one."""
