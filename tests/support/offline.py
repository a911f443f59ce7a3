"""Settings that stop cloud clients from looking for metadata servers or real credentials."""

OFFLINE_ENVIRONMENT = {
    "AWS_EC2_METADATA_DISABLED": "true",
    "AWS_CONFIG_FILE": "/dev/null",
    "NO_GCE_CHECK": "true",
    "DET_SEGMENT_ENABLED": "false",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "OMP_NUM_THREADS": "1",
}
