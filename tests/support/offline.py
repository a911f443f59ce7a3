"""Settings that keep clients away from metadata servers, real services and real credentials."""

import atexit
import socket

# This socket is bound but never listens, so its port refuses every connection.
_refusing = socket.socket()
_refusing.bind(("127.0.0.1", 0))
atexit.register(_refusing.close)
NOWHERE = f"127.0.0.1:{_refusing.getsockname()[1]}"

OFFLINE_ENVIRONMENT = {
    "AWS_EC2_METADATA_DISABLED": "true",
    "AWS_CONFIG_FILE": "/dev/null",
    "NO_GCE_CHECK": "true",
    "DET_SEGMENT_ENABLED": "false",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "OMP_NUM_THREADS": "1",
    "SLACK_WEBHOOK_URL": "",
    "WANDB_MODE": "offline",
    "WANDB_BASE_URL": f"http://{NOWHERE}",
    "WANDB_ERROR_REPORTING": "false",
    "WANDB_X_DISABLE_STATS": "true",
    "WANDB_X_DISABLE_META": "true",
    "WANDB_X_DISABLE_MACHINE_INFO": "true",
    "WANDB_X_STATS_COREWEAVE_METADATA_BASE_URL": f"http://{NOWHERE}",
    "COMET_START_ONLINE": "0",
    "COMET_URL_OVERRIDE": f"http://{NOWHERE}/clientlib/",
    "COMET_INTERNAL_SENTRY_DSN": f"http://key@{NOWHERE}/1",
    "COMET_ERROR_TRACKING_ENABLE": "false",
    "COMET_AUTO_LOG_ENV_DETAILS": "false",
    "COMET_AUTO_LOG_CO2": "false",
    "COMET_DISABLE_AUTO_LOGGING": "1",
}
