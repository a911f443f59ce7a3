"""The backend of a task on a Determined cluster."""
